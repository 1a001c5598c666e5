from msa_core.proto import api_pb2 as _api_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    DATA_TYPE_FLOAT32: _ClassVar[DataType]
    DATA_TYPE_FLOAT16: _ClassVar[DataType]
    DATA_TYPE_BFLOAT16: _ClassVar[DataType]
    DATA_TYPE_INT8: _ClassVar[DataType]
    DATA_TYPE_INT64: _ClassVar[DataType]

class Transport(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TRANSPORT_UNSPECIFIED: _ClassVar[Transport]
    TRANSPORT_GRPC: _ClassVar[Transport]
    TRANSPORT_SHARED_MEMORY: _ClassVar[Transport]
    TRANSPORT_CUDA_IPC: _ClassVar[Transport]
    TRANSPORT_NIXL: _ClassVar[Transport]
DATA_TYPE_UNSPECIFIED: DataType
DATA_TYPE_FLOAT32: DataType
DATA_TYPE_FLOAT16: DataType
DATA_TYPE_BFLOAT16: DataType
DATA_TYPE_INT8: DataType
DATA_TYPE_INT64: DataType
TRANSPORT_UNSPECIFIED: Transport
TRANSPORT_GRPC: Transport
TRANSPORT_SHARED_MEMORY: Transport
TRANSPORT_CUDA_IPC: Transport
TRANSPORT_NIXL: Transport

class TensorFrame(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("ticket", "tensors")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ticket: str
    tensors: _containers.RepeatedCompositeFieldContainer[TensorFrame]
    def __init__(self, ticket: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[TensorFrame, _Mapping]]] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ("slab", "offset", "size")
    SLAB_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    slab: int
    offset: int
    size: int
    def __init__(self, slab: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class SharedFile(_message.Message):
    __slots__ = ("pid", "descriptor", "name")
    PID_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    pid: int
    descriptor: int
    name: str
    def __init__(self, pid: _Optional[int] = ..., descriptor: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class CudaAllocation(_message.Message):
    __slots__ = ("handle", "offset")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    offset: int
    def __init__(self, handle: _Optional[bytes] = ..., offset: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("place", "file", "allocation", "data", "layer", "memory_slots")
    PLACE_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    ALLOCATION_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    MEMORY_SLOTS_FIELD_NUMBER: _ClassVar[int]
    place: Place
    file: SharedFile
    allocation: CudaAllocation
    data: bytes
    layer: int
    memory_slots: int
    def __init__(self, place: _Optional[_Union[Place, _Mapping]] = ..., file: _Optional[_Union[SharedFile, _Mapping]] = ..., allocation: _Optional[_Union[CudaAllocation, _Mapping]] = ..., data: _Optional[bytes] = ..., layer: _Optional[int] = ..., memory_slots: _Optional[int] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("transport", "ticket", "pieces", "echo")
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    transport: Transport
    ticket: str
    pieces: int
    echo: bytes
    def __init__(self, transport: _Optional[_Union[Transport, str]] = ..., ticket: _Optional[str] = ..., pieces: _Optional[int] = ..., echo: _Optional[bytes] = ...) -> None: ...

class PullResponse(_message.Message):
    __slots__ = ("pieces",)
    PIECES_FIELD_NUMBER: _ClassVar[int]
    pieces: _containers.RepeatedCompositeFieldContainer[Piece]
    def __init__(self, pieces: _Optional[_Iterable[_Union[Piece, _Mapping]]] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("places",)
    PLACES_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedCompositeFieldContainer[Place]
    def __init__(self, places: _Optional[_Iterable[_Union[Place, _Mapping]]] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("places", "agent", "targets", "gpu")
    PLACES_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedCompositeFieldContainer[Place]
    agent: bytes
    targets: bytes
    gpu: int
    def __init__(self, places: _Optional[_Iterable[_Union[Place, _Mapping]]] = ..., agent: _Optional[bytes] = ..., targets: _Optional[bytes] = ..., gpu: _Optional[int] = ...) -> None: ...

class WriteResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Fingerprint(_message.Message):
    __slots__ = ("model", "weights", "config", "tokenizer", "dtype", "encoders")
    class EncodersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ENCODERS_FIELD_NUMBER: _ClassVar[int]
    model: str
    weights: str
    config: str
    tokenizer: str
    dtype: str
    encoders: _containers.ScalarMap[str, str]
    def __init__(self, model: _Optional[str] = ..., weights: _Optional[str] = ..., config: _Optional[str] = ..., tokenizer: _Optional[str] = ..., dtype: _Optional[str] = ..., encoders: _Optional[_Mapping[str, str]] = ...) -> None: ...

class InfoRequest(_message.Message):
    __slots__ = ("caught_up_epoch", "as_prefill", "prefill_addresses")
    CAUGHT_UP_EPOCH_FIELD_NUMBER: _ClassVar[int]
    AS_PREFILL_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    caught_up_epoch: int
    as_prefill: bool
    prefill_addresses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, caught_up_epoch: _Optional[int] = ..., as_prefill: _Optional[bool] = ..., prefill_addresses: _Optional[_Iterable[str]] = ...) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("status", "fingerprint", "block_size", "epoch", "adapters", "both_roles", "setbacks", "warnings")
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    STATUS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    BOTH_ROLES_FIELD_NUMBER: _ClassVar[int]
    SETBACKS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    status: _api_pb2.NodeStatus
    fingerprint: Fingerprint
    block_size: int
    epoch: int
    adapters: _containers.ScalarMap[str, str]
    both_roles: bool
    setbacks: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, status: _Optional[_Union[_api_pb2.NodeStatus, _Mapping]] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., block_size: _Optional[int] = ..., epoch: _Optional[int] = ..., adapters: _Optional[_Mapping[str, str]] = ..., both_roles: _Optional[bool] = ..., setbacks: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class ProfileRequest(_message.Message):
    __slots__ = ("seconds",)
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    def __init__(self, seconds: _Optional[float] = ...) -> None: ...

class ProfileResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class EvictRequest(_message.Message):
    __slots__ = ("session", "banks")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    BANKS_FIELD_NUMBER: _ClassVar[int]
    session: str
    banks: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, session: _Optional[str] = ..., banks: _Optional[_Iterable[str]] = ...) -> None: ...

class EvictResponse(_message.Message):
    __slots__ = ("found",)
    FOUND_FIELD_NUMBER: _ClassVar[int]
    found: bool
    def __init__(self, found: _Optional[bool] = ...) -> None: ...

class Bank(_message.Message):
    __slots__ = ("uuid", "fingerprint", "encoder", "cosine", "adapted", "horizon", "visible")
    UUID_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    COSINE_FIELD_NUMBER: _ClassVar[int]
    ADAPTED_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    VISIBLE_FIELD_NUMBER: _ClassVar[int]
    uuid: str
    fingerprint: Fingerprint
    encoder: str
    cosine: bool
    adapted: bool
    horizon: int
    visible: Stamp
    def __init__(self, uuid: _Optional[str] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., encoder: _Optional[str] = ..., cosine: _Optional[bool] = ..., adapted: _Optional[bool] = ..., horizon: _Optional[int] = ..., visible: _Optional[_Union[Stamp, _Mapping]] = ...) -> None: ...

class Stamp(_message.Message):
    __slots__ = ("position", "mark")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    position: int
    mark: int
    def __init__(self, position: _Optional[int] = ..., mark: _Optional[int] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("index", "addresses")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    index: int
    addresses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, index: _Optional[int] = ..., addresses: _Optional[_Iterable[str]] = ...) -> None: ...

class PositionRequest(_message.Message):
    __slots__ = ("bank",)
    BANK_FIELD_NUMBER: _ClassVar[int]
    bank: Bank
    def __init__(self, bank: _Optional[_Union[Bank, _Mapping]] = ...) -> None: ...

class PositionResponse(_message.Message):
    __slots__ = ("position", "gap_end", "mark")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    GAP_END_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    position: int
    gap_end: int
    mark: int
    def __init__(self, position: _Optional[int] = ..., gap_end: _Optional[int] = ..., mark: _Optional[int] = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("number", "version")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    number: int
    version: int
    def __init__(self, number: _Optional[int] = ..., version: _Optional[int] = ...) -> None: ...

class Stretch(_message.Message):
    __slots__ = ("after", "through", "additions", "removals", "stamps")
    AFTER_FIELD_NUMBER: _ClassVar[int]
    THROUGH_FIELD_NUMBER: _ClassVar[int]
    ADDITIONS_FIELD_NUMBER: _ClassVar[int]
    REMOVALS_FIELD_NUMBER: _ClassVar[int]
    STAMPS_FIELD_NUMBER: _ClassVar[int]
    after: int
    through: int
    additions: _containers.RepeatedCompositeFieldContainer[Change]
    removals: _containers.RepeatedCompositeFieldContainer[Change]
    stamps: _containers.RepeatedCompositeFieldContainer[Stamp]
    def __init__(self, after: _Optional[int] = ..., through: _Optional[int] = ..., additions: _Optional[_Iterable[_Union[Change, _Mapping]]] = ..., removals: _Optional[_Iterable[_Union[Change, _Mapping]]] = ..., stamps: _Optional[_Iterable[_Union[Stamp, _Mapping]]] = ...) -> None: ...

class AppendRequest(_message.Message):
    __slots__ = ("bank", "stretch", "layers", "frames")
    BANK_FIELD_NUMBER: _ClassVar[int]
    STRETCH_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    bank: Bank
    stretch: Stretch
    layers: _containers.RepeatedScalarFieldContainer[int]
    frames: _containers.RepeatedCompositeFieldContainer[TensorFrame]
    def __init__(self, bank: _Optional[_Union[Bank, _Mapping]] = ..., stretch: _Optional[_Union[Stretch, _Mapping]] = ..., layers: _Optional[_Iterable[int]] = ..., frames: _Optional[_Iterable[_Union[TensorFrame, _Mapping]]] = ...) -> None: ...

class AppendResponse(_message.Message):
    __slots__ = ("position",)
    POSITION_FIELD_NUMBER: _ClassVar[int]
    position: int
    def __init__(self, position: _Optional[int] = ...) -> None: ...

class CopyRequest(_message.Message):
    __slots__ = ("bank", "stretch", "sources")
    BANK_FIELD_NUMBER: _ClassVar[int]
    STRETCH_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    bank: Bank
    stretch: Stretch
    sources: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, bank: _Optional[_Union[Bank, _Mapping]] = ..., stretch: _Optional[_Union[Stretch, _Mapping]] = ..., sources: _Optional[_Iterable[str]] = ...) -> None: ...

class CopyResponse(_message.Message):
    __slots__ = ("incomplete",)
    INCOMPLETE_FIELD_NUMBER: _ClassVar[int]
    incomplete: bool
    def __init__(self, incomplete: _Optional[bool] = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("bank", "numbers", "pulls")
    BANK_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    PULLS_FIELD_NUMBER: _ClassVar[int]
    bank: Bank
    numbers: _containers.RepeatedScalarFieldContainer[int]
    pulls: bool
    def __init__(self, bank: _Optional[_Union[Bank, _Mapping]] = ..., numbers: _Optional[_Iterable[int]] = ..., pulls: _Optional[bool] = ...) -> None: ...

class ExportResponse(_message.Message):
    __slots__ = ("numbers", "layers", "frames", "offer")
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    layers: _containers.RepeatedScalarFieldContainer[int]
    frames: _containers.RepeatedCompositeFieldContainer[TensorFrame]
    offer: Offer
    def __init__(self, numbers: _Optional[_Iterable[int]] = ..., layers: _Optional[_Iterable[int]] = ..., frames: _Optional[_Iterable[_Union[TensorFrame, _Mapping]]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ...) -> None: ...

class CompactRequest(_message.Message):
    __slots__ = ("bank", "thorough")
    BANK_FIELD_NUMBER: _ClassVar[int]
    THOROUGH_FIELD_NUMBER: _ClassVar[int]
    bank: Bank
    thorough: bool
    def __init__(self, bank: _Optional[_Union[Bank, _Mapping]] = ..., thorough: _Optional[bool] = ...) -> None: ...

class CompactResponse(_message.Message):
    __slots__ = ("done", "segments", "bytes")
    DONE_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    done: bool
    segments: int
    bytes: int
    def __init__(self, done: _Optional[bool] = ..., segments: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("version", "top_k", "reductions", "filter")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    REDUCTIONS_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    version: int
    top_k: int
    reductions: _api_pb2.Reductions
    filter: int
    def __init__(self, version: _Optional[int] = ..., top_k: _Optional[int] = ..., reductions: _Optional[_Union[_api_pb2.Reductions, _Mapping]] = ..., filter: _Optional[int] = ...) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ("bank", "layer", "queries", "frames")
    BANK_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    bank: Bank
    layer: int
    queries: _containers.RepeatedCompositeFieldContainer[Query]
    frames: _containers.RepeatedCompositeFieldContainer[TensorFrame]
    def __init__(self, bank: _Optional[_Union[Bank, _Mapping]] = ..., layer: _Optional[int] = ..., queries: _Optional[_Iterable[_Union[Query, _Mapping]]] = ..., frames: _Optional[_Iterable[_Union[TensorFrame, _Mapping]]] = ...) -> None: ...

class ScoreResponse(_message.Message):
    __slots__ = ("selections",)
    SELECTIONS_FIELD_NUMBER: _ClassVar[int]
    selections: _containers.RepeatedCompositeFieldContainer[_api_pb2.Selection]
    def __init__(self, selections: _Optional[_Iterable[_Union[_api_pb2.Selection, _Mapping]]] = ...) -> None: ...

class Terms(_message.Message):
    __slots__ = ("hashes",)
    HASHES_FIELD_NUMBER: _ClassVar[int]
    hashes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, hashes: _Optional[_Iterable[int]] = ...) -> None: ...

class CountRequest(_message.Message):
    __slots__ = ("bank", "version", "allowed", "terms")
    BANK_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    bank: Bank
    version: int
    allowed: bytes
    terms: Terms
    def __init__(self, bank: _Optional[_Union[Bank, _Mapping]] = ..., version: _Optional[int] = ..., allowed: _Optional[bytes] = ..., terms: _Optional[_Union[Terms, _Mapping]] = ...) -> None: ...

class CountResponse(_message.Message):
    __slots__ = ("passages", "length", "having")
    PASSAGES_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    HAVING_FIELD_NUMBER: _ClassVar[int]
    passages: int
    length: int
    having: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, passages: _Optional[int] = ..., length: _Optional[int] = ..., having: _Optional[_Iterable[int]] = ...) -> None: ...

class MatchRequest(_message.Message):
    __slots__ = ("query", "weights", "mean_length", "top_k")
    QUERY_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    MEAN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    query: CountRequest
    weights: _containers.RepeatedScalarFieldContainer[float]
    mean_length: float
    top_k: int
    def __init__(self, query: _Optional[_Union[CountRequest, _Mapping]] = ..., weights: _Optional[_Iterable[float]] = ..., mean_length: _Optional[float] = ..., top_k: _Optional[int] = ...) -> None: ...

class MatchResponse(_message.Message):
    __slots__ = ("selection",)
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    selection: _api_pb2.Selection
    def __init__(self, selection: _Optional[_Union[_api_pb2.Selection, _Mapping]] = ...) -> None: ...

class Wanted(_message.Message):
    __slots__ = ("number", "version")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    number: int
    version: int
    def __init__(self, number: _Optional[int] = ..., version: _Optional[int] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("bank", "layer", "passages", "pulls")
    BANK_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    PASSAGES_FIELD_NUMBER: _ClassVar[int]
    PULLS_FIELD_NUMBER: _ClassVar[int]
    bank: Bank
    layer: int
    passages: _containers.RepeatedCompositeFieldContainer[Wanted]
    pulls: bool
    def __init__(self, bank: _Optional[_Union[Bank, _Mapping]] = ..., layer: _Optional[int] = ..., passages: _Optional[_Iterable[_Union[Wanted, _Mapping]]] = ..., pulls: _Optional[bool] = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("numbers", "frames", "offer")
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    frames: _containers.RepeatedCompositeFieldContainer[TensorFrame]
    offer: Offer
    def __init__(self, numbers: _Optional[_Iterable[int]] = ..., frames: _Optional[_Iterable[_Union[TensorFrame, _Mapping]]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ...) -> None: ...

class DropRequest(_message.Message):
    __slots__ = ("uuids",)
    UUIDS_FIELD_NUMBER: _ClassVar[int]
    uuids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, uuids: _Optional[_Iterable[str]] = ...) -> None: ...

class DropResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Delivery(_message.Message):
    __slots__ = ("shard", "stretch")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    STRETCH_FIELD_NUMBER: _ClassVar[int]
    shard: Shard
    stretch: Stretch
    def __init__(self, shard: _Optional[_Union[Shard, _Mapping]] = ..., stretch: _Optional[_Union[Stretch, _Mapping]] = ...) -> None: ...

class Content(_message.Message):
    __slots__ = ("token_ids", "text", "terms")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    text: str
    terms: Terms
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., text: _Optional[str] = ..., terms: _Optional[_Union[Terms, _Mapping]] = ...) -> None: ...

class EncodeRequest(_message.Message):
    __slots__ = ("bank", "deliveries", "passages")
    class PassagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Content
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Content, _Mapping]] = ...) -> None: ...
    BANK_FIELD_NUMBER: _ClassVar[int]
    DELIVERIES_FIELD_NUMBER: _ClassVar[int]
    PASSAGES_FIELD_NUMBER: _ClassVar[int]
    bank: Bank
    deliveries: _containers.RepeatedCompositeFieldContainer[Delivery]
    passages: _containers.MessageMap[int, Content]
    def __init__(self, bank: _Optional[_Union[Bank, _Mapping]] = ..., deliveries: _Optional[_Iterable[_Union[Delivery, _Mapping]]] = ..., passages: _Optional[_Mapping[int, Content]] = ...) -> None: ...

class EncodeResponse(_message.Message):
    __slots__ = ("failed", "seconds")
    class FailedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    FAILED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    failed: _containers.ScalarMap[int, str]
    seconds: float
    def __init__(self, failed: _Optional[_Mapping[int, str]] = ..., seconds: _Optional[float] = ...) -> None: ...

class Memory(_message.Message):
    __slots__ = ("bank", "version", "shards", "layers", "top_k", "reductions", "routing_indices", "given", "max_chunks", "allowed")
    BANK_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    REDUCTIONS_FIELD_NUMBER: _ClassVar[int]
    ROUTING_INDICES_FIELD_NUMBER: _ClassVar[int]
    GIVEN_FIELD_NUMBER: _ClassVar[int]
    MAX_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    bank: Bank
    version: int
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    layers: _containers.RepeatedScalarFieldContainer[int]
    top_k: int
    reductions: _api_pb2.Reductions
    routing_indices: _containers.RepeatedScalarFieldContainer[int]
    given: _containers.RepeatedCompositeFieldContainer[_api_pb2.Selection]
    max_chunks: int
    allowed: bytes
    def __init__(self, bank: _Optional[_Union[Bank, _Mapping]] = ..., version: _Optional[int] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., layers: _Optional[_Iterable[int]] = ..., top_k: _Optional[int] = ..., reductions: _Optional[_Union[_api_pb2.Reductions, _Mapping]] = ..., routing_indices: _Optional[_Iterable[int]] = ..., given: _Optional[_Iterable[_Union[_api_pb2.Selection, _Mapping]]] = ..., max_chunks: _Optional[int] = ..., allowed: _Optional[bytes] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("prefix_ids", "token_ids", "first_position", "memory", "scope", "session", "adapter", "salt", "images")
    PREFIX_IDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_POSITION_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    prefix_ids: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    first_position: int
    memory: Memory
    scope: str
    session: _api_pb2.Session
    adapter: str
    salt: str
    images: _containers.RepeatedCompositeFieldContainer[Image]
    def __init__(self, prefix_ids: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., first_position: _Optional[int] = ..., memory: _Optional[_Union[Memory, _Mapping]] = ..., scope: _Optional[str] = ..., session: _Optional[_Union[_api_pb2.Session, _Mapping]] = ..., adapter: _Optional[str] = ..., salt: _Optional[str] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("data", "first_token")
    DATA_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    first_token: int
    def __init__(self, data: _Optional[bytes] = ..., first_token: _Optional[int] = ...) -> None: ...

class Urgency(_message.Message):
    __slots__ = ("priority", "age_seconds", "begun", "caller")
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    priority: int
    age_seconds: float
    begun: bool
    caller: int
    def __init__(self, priority: _Optional[int] = ..., age_seconds: _Optional[float] = ..., begun: _Optional[bool] = ..., caller: _Optional[int] = ...) -> None: ...

class RouteRequest(_message.Message):
    __slots__ = ("prompt", "depth", "urgency")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    DEPTH_FIELD_NUMBER: _ClassVar[int]
    URGENCY_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    depth: int
    urgency: Urgency
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., depth: _Optional[int] = ..., urgency: _Optional[_Union[Urgency, _Mapping]] = ...) -> None: ...

class RouteResponse(_message.Message):
    __slots__ = ("round",)
    ROUND_FIELD_NUMBER: _ClassVar[int]
    round: _api_pb2.Round
    def __init__(self, round: _Optional[_Union[_api_pb2.Round, _Mapping]] = ...) -> None: ...

class WarmRequest(_message.Message):
    __slots__ = ("prompt",)
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ...) -> None: ...

class WarmResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class KVPart(_message.Message):
    __slots__ = ("first_layer", "stop_layer", "first_head", "stop_head", "stripe", "stripes")
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    STOP_LAYER_FIELD_NUMBER: _ClassVar[int]
    FIRST_HEAD_FIELD_NUMBER: _ClassVar[int]
    STOP_HEAD_FIELD_NUMBER: _ClassVar[int]
    STRIPE_FIELD_NUMBER: _ClassVar[int]
    STRIPES_FIELD_NUMBER: _ClassVar[int]
    first_layer: int
    stop_layer: int
    first_head: int
    stop_head: int
    stripe: int
    stripes: int
    def __init__(self, first_layer: _Optional[int] = ..., stop_layer: _Optional[int] = ..., first_head: _Optional[int] = ..., stop_head: _Optional[int] = ..., stripe: _Optional[int] = ..., stripes: _Optional[int] = ...) -> None: ...

class Reservation(_message.Message):
    __slots__ = ("held_tokens",)
    HELD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    held_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, held_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("prompt", "sampling", "fingerprint", "block_size", "prompt_logprobs", "urgency", "reservation", "int8", "parts", "prompt_hidden_states")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    URGENCY_FIELD_NUMBER: _ClassVar[int]
    RESERVATION_FIELD_NUMBER: _ClassVar[int]
    INT8_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    sampling: _api_pb2.Sampling
    fingerprint: Fingerprint
    block_size: int
    prompt_logprobs: int
    urgency: Urgency
    reservation: Reservation
    int8: bool
    parts: _containers.RepeatedCompositeFieldContainer[KVPart]
    prompt_hidden_states: bool
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., sampling: _Optional[_Union[_api_pb2.Sampling, _Mapping]] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., block_size: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., urgency: _Optional[_Union[Urgency, _Mapping]] = ..., reservation: _Optional[_Union[Reservation, _Mapping]] = ..., int8: _Optional[bool] = ..., parts: _Optional[_Iterable[_Union[KVPart, _Mapping]]] = ..., prompt_hidden_states: _Optional[bool] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("address", "part")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    address: str
    part: KVPart
    def __init__(self, address: _Optional[str] = ..., part: _Optional[_Union[KVPart, _Mapping]] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("ticket", "sources")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    ticket: str
    sources: _containers.RepeatedCompositeFieldContainer[Source]
    def __init__(self, ticket: _Optional[str] = ..., sources: _Optional[_Iterable[_Union[Source, _Mapping]]] = ...) -> None: ...

class Handoff(_message.Message):
    __slots__ = ("bytes", "seconds", "overlapped_seconds")
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    OVERLAPPED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    seconds: float
    overlapped_seconds: float
    def __init__(self, bytes: _Optional[int] = ..., seconds: _Optional[float] = ..., overlapped_seconds: _Optional[float] = ...) -> None: ...

class Prefilled(_message.Message):
    __slots__ = ("round", "cached_slots", "routing_seconds", "queue_seconds", "prompt", "room", "handoff")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CACHED_SLOTS_FIELD_NUMBER: _ClassVar[int]
    ROUTING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_FIELD_NUMBER: _ClassVar[int]
    round: _api_pb2.Round
    cached_slots: int
    routing_seconds: float
    queue_seconds: float
    prompt: _containers.RepeatedCompositeFieldContainer[_api_pb2.ScoredToken]
    room: int
    handoff: Handoff
    def __init__(self, round: _Optional[_Union[_api_pb2.Round, _Mapping]] = ..., cached_slots: _Optional[int] = ..., routing_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., prompt: _Optional[_Iterable[_Union[_api_pb2.ScoredToken, _Mapping]]] = ..., room: _Optional[int] = ..., handoff: _Optional[_Union[Handoff, _Mapping]] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "finish_reason", "scores")
    ID_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    id: int
    finish_reason: _api_pb2.FinishReason
    scores: _api_pb2.ScoredToken
    def __init__(self, id: _Optional[int] = ..., finish_reason: _Optional[_Union[_api_pb2.FinishReason, str]] = ..., scores: _Optional[_Union[_api_pb2.ScoredToken, _Mapping]] = ...) -> None: ...

class PrefillResponse(_message.Message):
    __slots__ = ("turn", "prefilled", "token", "memory_slots")
    TURN_FIELD_NUMBER: _ClassVar[int]
    PREFILLED_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    MEMORY_SLOTS_FIELD_NUMBER: _ClassVar[int]
    turn: Turn
    prefilled: Prefilled
    token: Token
    memory_slots: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, turn: _Optional[_Union[Turn, _Mapping]] = ..., prefilled: _Optional[_Union[Prefilled, _Mapping]] = ..., token: _Optional[_Union[Token, _Mapping]] = ..., memory_slots: _Optional[_Iterable[int]] = ...) -> None: ...

class RetrieveRequest(_message.Message):
    __slots__ = ("memory", "text", "terms", "caller")
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    memory: Memory
    text: str
    terms: Terms
    caller: int
    def __init__(self, memory: _Optional[_Union[Memory, _Mapping]] = ..., text: _Optional[str] = ..., terms: _Optional[_Union[Terms, _Mapping]] = ..., caller: _Optional[int] = ...) -> None: ...

class RetrieveResponse(_message.Message):
    __slots__ = ("by_meaning", "by_terms")
    BY_MEANING_FIELD_NUMBER: _ClassVar[int]
    BY_TERMS_FIELD_NUMBER: _ClassVar[int]
    by_meaning: _api_pb2.Selection
    by_terms: _api_pb2.Selection
    def __init__(self, by_meaning: _Optional[_Union[_api_pb2.Selection, _Mapping]] = ..., by_terms: _Optional[_Union[_api_pb2.Selection, _Mapping]] = ...) -> None: ...

class RerankRequest(_message.Message):
    __slots__ = ("reranker", "pin", "question", "passages", "caller")
    RERANKER_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    PASSAGES_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    reranker: str
    pin: str
    question: str
    passages: _containers.RepeatedScalarFieldContainer[str]
    caller: int
    def __init__(self, reranker: _Optional[str] = ..., pin: _Optional[str] = ..., question: _Optional[str] = ..., passages: _Optional[_Iterable[str]] = ..., caller: _Optional[int] = ...) -> None: ...

class RerankResponse(_message.Message):
    __slots__ = ("logits", "tokens")
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    logits: _containers.RepeatedScalarFieldContainer[float]
    tokens: int
    def __init__(self, logits: _Optional[_Iterable[float]] = ..., tokens: _Optional[int] = ...) -> None: ...

class EmbedRequest(_message.Message):
    __slots__ = ("encoder", "pin", "texts", "questions", "caller")
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    encoder: str
    pin: str
    texts: _containers.RepeatedScalarFieldContainer[str]
    questions: bool
    caller: int
    def __init__(self, encoder: _Optional[str] = ..., pin: _Optional[str] = ..., texts: _Optional[_Iterable[str]] = ..., questions: _Optional[bool] = ..., caller: _Optional[int] = ...) -> None: ...

class EmbedResponse(_message.Message):
    __slots__ = ("values", "tokens")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    tokens: int
    def __init__(self, values: _Optional[_Iterable[float]] = ..., tokens: _Optional[int] = ...) -> None: ...

class Stopping(_message.Message):
    __slots__ = ("max_tokens", "stop_token_ids")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, max_tokens: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Rules(_message.Message):
    __slots__ = ("answer_start", "penalties", "min_tokens", "grammar")
    ANSWER_START_FIELD_NUMBER: _ClassVar[int]
    PENALTIES_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    answer_start: int
    penalties: _api_pb2.Sampling
    min_tokens: int
    grammar: str
    def __init__(self, answer_start: _Optional[int] = ..., penalties: _Optional[_Union[_api_pb2.Sampling, _Mapping]] = ..., min_tokens: _Optional[int] = ..., grammar: _Optional[str] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("logprobs", "logits", "hidden_states")
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    logprobs: int
    logits: bool
    hidden_states: bool
    def __init__(self, logprobs: _Optional[int] = ..., logits: _Optional[bool] = ..., hidden_states: _Optional[bool] = ...) -> None: ...

class BeamSearch(_message.Message):
    __slots__ = ("width", "length_penalty", "stop_strings", "stripped")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    LENGTH_PENALTY_FIELD_NUMBER: _ClassVar[int]
    STOP_STRINGS_FIELD_NUMBER: _ClassVar[int]
    STRIPPED_FIELD_NUMBER: _ClassVar[int]
    width: int
    length_penalty: float
    stop_strings: _containers.RepeatedScalarFieldContainer[str]
    stripped: bool
    def __init__(self, width: _Optional[int] = ..., length_penalty: _Optional[float] = ..., stop_strings: _Optional[_Iterable[str]] = ..., stripped: _Optional[bool] = ...) -> None: ...

class Beam(_message.Message):
    __slots__ = ("score", "tokens")
    SCORE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    score: float
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    def __init__(self, score: _Optional[float] = ..., tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ...) -> None: ...

class Beams(_message.Message):
    __slots__ = ("finished",)
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    finished: _containers.RepeatedCompositeFieldContainer[Beam]
    def __init__(self, finished: _Optional[_Iterable[_Union[Beam, _Mapping]]] = ...) -> None: ...

class BeamStep(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Start(_message.Message):
    __slots__ = ("prompt", "sampling", "stopping", "prefill_address", "token_ids", "report", "urgency", "feed", "rules", "prompt_logprobs", "handle", "parent", "number", "beams", "prediction", "no_speculation", "prompt_hidden_states")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    URGENCY_FIELD_NUMBER: _ClassVar[int]
    FEED_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    BEAMS_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    NO_SPECULATION_FIELD_NUMBER: _ClassVar[int]
    PROMPT_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    sampling: _api_pb2.Sampling
    stopping: Stopping
    prefill_address: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    report: Report
    urgency: Urgency
    feed: str
    rules: Rules
    prompt_logprobs: int
    handle: str
    parent: str
    number: int
    beams: BeamSearch
    prediction: _containers.RepeatedScalarFieldContainer[int]
    no_speculation: bool
    prompt_hidden_states: bool
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., sampling: _Optional[_Union[_api_pb2.Sampling, _Mapping]] = ..., stopping: _Optional[_Union[Stopping, _Mapping]] = ..., prefill_address: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., urgency: _Optional[_Union[Urgency, _Mapping]] = ..., feed: _Optional[str] = ..., rules: _Optional[_Union[Rules, _Mapping]] = ..., prompt_logprobs: _Optional[int] = ..., handle: _Optional[str] = ..., parent: _Optional[str] = ..., number: _Optional[int] = ..., beams: _Optional[_Union[BeamSearch, _Mapping]] = ..., prediction: _Optional[_Iterable[int]] = ..., no_speculation: _Optional[bool] = ..., prompt_hidden_states: _Optional[bool] = ...) -> None: ...

class Rewind(_message.Message):
    __slots__ = ("keep", "token_ids", "stopping")
    KEEP_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    keep: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    stopping: Stopping
    def __init__(self, keep: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., stopping: _Optional[_Union[Stopping, _Mapping]] = ...) -> None: ...

class GenerateRequest(_message.Message):
    __slots__ = ("start", "rewind")
    START_FIELD_NUMBER: _ClassVar[int]
    REWIND_FIELD_NUMBER: _ClassVar[int]
    start: Start
    rewind: Rewind
    def __init__(self, start: _Optional[_Union[Start, _Mapping]] = ..., rewind: _Optional[_Union[Rewind, _Mapping]] = ...) -> None: ...

class Rewound(_message.Message):
    __slots__ = ("full",)
    FULL_FIELD_NUMBER: _ClassVar[int]
    full: bool
    def __init__(self, full: _Optional[bool] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Closed(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Delayed(_message.Message):
    __slots__ = ("paused_seconds", "held_up_seconds")
    PAUSED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HELD_UP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    paused_seconds: float
    held_up_seconds: float
    def __init__(self, paused_seconds: _Optional[float] = ..., held_up_seconds: _Optional[float] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("prefilled", "token", "rewound", "closed", "beam_step", "beams", "delayed")
    PREFILLED_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    REWOUND_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    BEAM_STEP_FIELD_NUMBER: _ClassVar[int]
    BEAMS_FIELD_NUMBER: _ClassVar[int]
    DELAYED_FIELD_NUMBER: _ClassVar[int]
    prefilled: Prefilled
    token: Token
    rewound: Rewound
    closed: Closed
    beam_step: BeamStep
    beams: Beams
    delayed: Delayed
    def __init__(self, prefilled: _Optional[_Union[Prefilled, _Mapping]] = ..., token: _Optional[_Union[Token, _Mapping]] = ..., rewound: _Optional[_Union[Rewound, _Mapping]] = ..., closed: _Optional[_Union[Closed, _Mapping]] = ..., beam_step: _Optional[_Union[BeamStep, _Mapping]] = ..., beams: _Optional[_Union[Beams, _Mapping]] = ..., delayed: _Optional[_Union[Delayed, _Mapping]] = ...) -> None: ...

class FeedRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class FeedEvent(_message.Message):
    __slots__ = ("number", "after", "event")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    EVENT_FIELD_NUMBER: _ClassVar[int]
    number: int
    after: int
    event: Event
    def __init__(self, number: _Optional[int] = ..., after: _Optional[int] = ..., event: _Optional[_Union[Event, _Mapping]] = ...) -> None: ...

class FeedResponse(_message.Message):
    __slots__ = ("numbers", "token_ids", "events")
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    events: _containers.RepeatedCompositeFieldContainer[FeedEvent]
    def __init__(self, numbers: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., events: _Optional[_Iterable[_Union[FeedEvent, _Mapping]]] = ...) -> None: ...
