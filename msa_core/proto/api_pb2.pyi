import datetime

from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Scope(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SCOPE_UNSPECIFIED: _ClassVar[Scope]
    SCOPE_READ: _ClassVar[Scope]
    SCOPE_WRITE: _ClassVar[Scope]
    SCOPE_ADMIN: _ClassVar[Scope]

class Period(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PERIOD_UNSPECIFIED: _ClassVar[Period]
    PERIOD_DAY: _ClassVar[Period]
    PERIOD_MONTH: _ClassVar[Period]

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROLE_UNSPECIFIED: _ClassVar[Role]
    ROLE_USER: _ClassVar[Role]
    ROLE_ASSISTANT: _ClassVar[Role]
    ROLE_SYSTEM: _ClassVar[Role]
    ROLE_TOOL: _ClassVar[Role]

class Reduce(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REDUCE_UNSPECIFIED: _ClassVar[Reduce]
    REDUCE_MAX: _ClassVar[Reduce]
    REDUCE_MEAN: _ClassVar[Reduce]
    REDUCE_LAST: _ClassVar[Reduce]

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNSPECIFIED: _ClassVar[FinishReason]
    FINISH_REASON_STOP: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]
    FINISH_REASON_NO_ANSWER: _ClassVar[FinishReason]
    FINISH_REASON_MAX_ROUNDS: _ClassVar[FinishReason]
    FINISH_REASON_MAX_INJECTED_TOKENS: _ClassVar[FinishReason]
    FINISH_REASON_NOTHING_RELEVANT: _ClassVar[FinishReason]
    FINISH_REASON_TOOL_CALLS: _ClassVar[FinishReason]

class ShardState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SHARD_STATE_UNSPECIFIED: _ClassVar[ShardState]
    SHARD_STATE_JOINING: _ClassVar[ShardState]
    SHARD_STATE_ACTIVE: _ClassVar[ShardState]
    SHARD_STATE_DRAINING: _ClassVar[ShardState]
    SHARD_STATE_DRAINED: _ClassVar[ShardState]
SCOPE_UNSPECIFIED: Scope
SCOPE_READ: Scope
SCOPE_WRITE: Scope
SCOPE_ADMIN: Scope
PERIOD_UNSPECIFIED: Period
PERIOD_DAY: Period
PERIOD_MONTH: Period
ROLE_UNSPECIFIED: Role
ROLE_USER: Role
ROLE_ASSISTANT: Role
ROLE_SYSTEM: Role
ROLE_TOOL: Role
REDUCE_UNSPECIFIED: Reduce
REDUCE_MAX: Reduce
REDUCE_MEAN: Reduce
REDUCE_LAST: Reduce
FINISH_REASON_UNSPECIFIED: FinishReason
FINISH_REASON_STOP: FinishReason
FINISH_REASON_LENGTH: FinishReason
FINISH_REASON_NO_ANSWER: FinishReason
FINISH_REASON_MAX_ROUNDS: FinishReason
FINISH_REASON_MAX_INJECTED_TOKENS: FinishReason
FINISH_REASON_NOTHING_RELEVANT: FinishReason
FINISH_REASON_TOOL_CALLS: FinishReason
SHARD_STATE_UNSPECIFIED: ShardState
SHARD_STATE_JOINING: ShardState
SHARD_STATE_ACTIVE: ShardState
SHARD_STATE_DRAINING: ShardState
SHARD_STATE_DRAINED: ShardState

class Grant(_message.Message):
    __slots__ = ("bank", "scope")
    BANK_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    bank: str
    scope: Scope
    def __init__(self, bank: _Optional[str] = ..., scope: _Optional[_Union[Scope, str]] = ...) -> None: ...

class Key(_message.Message):
    __slots__ = ("name", "grants", "rate", "token_quota", "quota_period", "storage_quota", "expires", "last_used", "tokens_used", "bytes_stored", "old_secret_expires", "filter")
    NAME_FIELD_NUMBER: _ClassVar[int]
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_QUOTA_FIELD_NUMBER: _ClassVar[int]
    QUOTA_PERIOD_FIELD_NUMBER: _ClassVar[int]
    STORAGE_QUOTA_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    LAST_USED_FIELD_NUMBER: _ClassVar[int]
    TOKENS_USED_FIELD_NUMBER: _ClassVar[int]
    BYTES_STORED_FIELD_NUMBER: _ClassVar[int]
    OLD_SECRET_EXPIRES_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    name: str
    grants: _containers.RepeatedCompositeFieldContainer[Grant]
    rate: float
    token_quota: int
    quota_period: Period
    storage_quota: int
    expires: _timestamp_pb2.Timestamp
    last_used: _timestamp_pb2.Timestamp
    tokens_used: int
    bytes_stored: int
    old_secret_expires: _timestamp_pb2.Timestamp
    filter: _struct_pb2.Struct
    def __init__(self, name: _Optional[str] = ..., grants: _Optional[_Iterable[_Union[Grant, _Mapping]]] = ..., rate: _Optional[float] = ..., token_quota: _Optional[int] = ..., quota_period: _Optional[_Union[Period, str]] = ..., storage_quota: _Optional[int] = ..., expires: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., last_used: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., tokens_used: _Optional[int] = ..., bytes_stored: _Optional[int] = ..., old_secret_expires: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., filter: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...

class CreateKeyRequest(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: Key
    def __init__(self, key: _Optional[_Union[Key, _Mapping]] = ...) -> None: ...

class CreateKeyResponse(_message.Message):
    __slots__ = ("secret",)
    SECRET_FIELD_NUMBER: _ClassVar[int]
    secret: str
    def __init__(self, secret: _Optional[str] = ...) -> None: ...

class ListKeysRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListKeysResponse(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedCompositeFieldContainer[Key]
    def __init__(self, keys: _Optional[_Iterable[_Union[Key, _Mapping]]] = ...) -> None: ...

class UpdateKeyRequest(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: Key
    def __init__(self, key: _Optional[_Union[Key, _Mapping]] = ...) -> None: ...

class UpdateKeyResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RotateKeyRequest(_message.Message):
    __slots__ = ("name", "overlap_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OVERLAP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    overlap_seconds: float
    def __init__(self, name: _Optional[str] = ..., overlap_seconds: _Optional[float] = ...) -> None: ...

class RotateKeyResponse(_message.Message):
    __slots__ = ("secret",)
    SECRET_FIELD_NUMBER: _ClassVar[int]
    secret: str
    def __init__(self, secret: _Optional[str] = ...) -> None: ...

class ExportAccountsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExportAccountsResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class ImportAccountsRequest(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class ImportAccountsResponse(_message.Message):
    __slots__ = ("added", "conflicts")
    ADDED_FIELD_NUMBER: _ClassVar[int]
    CONFLICTS_FIELD_NUMBER: _ClassVar[int]
    added: _containers.RepeatedScalarFieldContainer[str]
    conflicts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, added: _Optional[_Iterable[str]] = ..., conflicts: _Optional[_Iterable[str]] = ...) -> None: ...

class ListUsageRequest(_message.Message):
    __slots__ = ("key", "bank", "since", "until")
    KEY_FIELD_NUMBER: _ClassVar[int]
    BANK_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    key: str
    bank: str
    since: str
    until: str
    def __init__(self, key: _Optional[str] = ..., bank: _Optional[str] = ..., since: _Optional[str] = ..., until: _Optional[str] = ...) -> None: ...

class DailyUsage(_message.Message):
    __slots__ = ("key", "bank", "day", "requests", "prompt_tokens", "completion_tokens")
    KEY_FIELD_NUMBER: _ClassVar[int]
    BANK_FIELD_NUMBER: _ClassVar[int]
    DAY_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    key: str
    bank: str
    day: str
    requests: int
    prompt_tokens: int
    completion_tokens: int
    def __init__(self, key: _Optional[str] = ..., bank: _Optional[str] = ..., day: _Optional[str] = ..., requests: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ...) -> None: ...

class ListUsageResponse(_message.Message):
    __slots__ = ("usage",)
    USAGE_FIELD_NUMBER: _ClassVar[int]
    usage: _containers.RepeatedCompositeFieldContainer[DailyUsage]
    def __init__(self, usage: _Optional[_Iterable[_Union[DailyUsage, _Mapping]]] = ...) -> None: ...

class BankChange(_message.Message):
    __slots__ = ("name", "share", "ready", "problem")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    name: str
    share: float
    ready: bool
    problem: str
    def __init__(self, name: _Optional[str] = ..., share: _Optional[float] = ..., ready: _Optional[bool] = ..., problem: _Optional[str] = ...) -> None: ...

class Models(_message.Message):
    __slots__ = ("current", "next", "share", "retiring", "problem", "banks")
    CURRENT_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    RETIRING_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    BANKS_FIELD_NUMBER: _ClassVar[int]
    current: str
    next: str
    share: float
    retiring: bool
    problem: str
    banks: _containers.RepeatedCompositeFieldContainer[BankChange]
    def __init__(self, current: _Optional[str] = ..., next: _Optional[str] = ..., share: _Optional[float] = ..., retiring: _Optional[bool] = ..., problem: _Optional[str] = ..., banks: _Optional[_Iterable[_Union[BankChange, _Mapping]]] = ...) -> None: ...

class GetModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetModelsResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: Models
    def __init__(self, models: _Optional[_Union[Models, _Mapping]] = ...) -> None: ...

class AddModelRequest(_message.Message):
    __slots__ = ("model", "revision", "nodes", "background")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    nodes: _containers.RepeatedScalarFieldContainer[str]
    background: bool
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., nodes: _Optional[_Iterable[str]] = ..., background: _Optional[bool] = ...) -> None: ...

class AddModelResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: Models
    def __init__(self, models: _Optional[_Union[Models, _Mapping]] = ...) -> None: ...

class ShiftTrafficRequest(_message.Message):
    __slots__ = ("share", "banks")
    SHARE_FIELD_NUMBER: _ClassVar[int]
    BANKS_FIELD_NUMBER: _ClassVar[int]
    share: float
    banks: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, share: _Optional[float] = ..., banks: _Optional[_Iterable[str]] = ...) -> None: ...

class ShiftTrafficResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: Models
    def __init__(self, models: _Optional[_Union[Models, _Mapping]] = ...) -> None: ...

class RetireModelRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RetireModelResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: Models
    def __init__(self, models: _Optional[_Union[Models, _Mapping]] = ...) -> None: ...

class CancelModelRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CancelModelResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: Models
    def __init__(self, models: _Optional[_Union[Models, _Mapping]] = ...) -> None: ...

class DeleteKeyRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DeleteKeyResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Session(_message.Message):
    __slots__ = ("id", "ttl_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: str
    ttl_seconds: float
    def __init__(self, id: _Optional[str] = ..., ttl_seconds: _Optional[float] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("role", "text", "name", "calls", "call_id", "time", "images")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    role: Role
    text: str
    name: str
    calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    call_id: str
    time: _timestamp_pb2.Timestamp
    images: _containers.RepeatedCompositeFieldContainer[Image]
    def __init__(self, role: _Optional[_Union[Role, str]] = ..., text: _Optional[str] = ..., name: _Optional[str] = ..., calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., call_id: _Optional[str] = ..., time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("data", "after_characters")
    DATA_FIELD_NUMBER: _ClassVar[int]
    AFTER_CHARACTERS_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    after_characters: int
    def __init__(self, data: _Optional[bytes] = ..., after_characters: _Optional[int] = ...) -> None: ...

class Tool(_message.Message):
    __slots__ = ("name", "description", "parameters", "strict")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    STRICT_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    parameters: str
    strict: bool
    def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., parameters: _Optional[str] = ..., strict: _Optional[bool] = ...) -> None: ...

class Tools(_message.Message):
    __slots__ = ("tools", "required", "single")
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_FIELD_NUMBER: _ClassVar[int]
    SINGLE_FIELD_NUMBER: _ClassVar[int]
    tools: _containers.RepeatedCompositeFieldContainer[Tool]
    required: bool
    single: bool
    def __init__(self, tools: _Optional[_Iterable[_Union[Tool, _Mapping]]] = ..., required: _Optional[bool] = ..., single: _Optional[bool] = ...) -> None: ...

class ToolCall(_message.Message):
    __slots__ = ("id", "name", "arguments", "index")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    arguments: str
    index: int
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., arguments: _Optional[str] = ..., index: _Optional[int] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_p", "top_k", "seed", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "greedy")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    GREEDY_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_p: float
    top_k: int
    seed: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    greedy: bool
    def __init__(self, temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., greedy: _Optional[bool] = ...) -> None: ...

class Decoding(_message.Message):
    __slots__ = ("choices", "beams", "length_penalty", "json_schema", "regex", "thinking_budget", "adapter", "logprobs", "prompt_logprobs", "logits", "hidden_states", "colocate", "skip_special_tokens", "show_retrieval", "prediction", "no_speculation", "prompt_hidden_states")
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    BEAMS_FIELD_NUMBER: _ClassVar[int]
    LENGTH_PENALTY_FIELD_NUMBER: _ClassVar[int]
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    REGEX_FIELD_NUMBER: _ClassVar[int]
    THINKING_BUDGET_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    COLOCATE_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SHOW_RETRIEVAL_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    NO_SPECULATION_FIELD_NUMBER: _ClassVar[int]
    PROMPT_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    choices: int
    beams: int
    length_penalty: float
    json_schema: str
    regex: str
    thinking_budget: int
    adapter: str
    logprobs: int
    prompt_logprobs: int
    logits: bool
    hidden_states: bool
    colocate: bool
    skip_special_tokens: bool
    show_retrieval: bool
    prediction: str
    no_speculation: bool
    prompt_hidden_states: bool
    def __init__(self, choices: _Optional[int] = ..., beams: _Optional[int] = ..., length_penalty: _Optional[float] = ..., json_schema: _Optional[str] = ..., regex: _Optional[str] = ..., thinking_budget: _Optional[int] = ..., adapter: _Optional[str] = ..., logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., logits: _Optional[bool] = ..., hidden_states: _Optional[bool] = ..., colocate: _Optional[bool] = ..., skip_special_tokens: _Optional[bool] = ..., show_retrieval: _Optional[bool] = ..., prediction: _Optional[str] = ..., no_speculation: _Optional[bool] = ..., prompt_hidden_states: _Optional[bool] = ...) -> None: ...

class Alternative(_message.Message):
    __slots__ = ("id", "text", "logprob", "utf8")
    ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    UTF8_FIELD_NUMBER: _ClassVar[int]
    id: int
    text: str
    logprob: float
    utf8: bytes
    def __init__(self, id: _Optional[int] = ..., text: _Optional[str] = ..., logprob: _Optional[float] = ..., utf8: _Optional[bytes] = ...) -> None: ...

class ScoredToken(_message.Message):
    __slots__ = ("id", "text", "logprob", "top", "logits", "hidden_state", "utf8")
    ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATE_FIELD_NUMBER: _ClassVar[int]
    UTF8_FIELD_NUMBER: _ClassVar[int]
    id: int
    text: str
    logprob: float
    top: _containers.RepeatedCompositeFieldContainer[Alternative]
    logits: _containers.RepeatedScalarFieldContainer[float]
    hidden_state: _containers.RepeatedScalarFieldContainer[float]
    utf8: bytes
    def __init__(self, id: _Optional[int] = ..., text: _Optional[str] = ..., logprob: _Optional[float] = ..., top: _Optional[_Iterable[_Union[Alternative, _Mapping]]] = ..., logits: _Optional[_Iterable[float]] = ..., hidden_state: _Optional[_Iterable[float]] = ..., utf8: _Optional[bytes] = ...) -> None: ...

class Choice(_message.Message):
    __slots__ = ("text", "reasoning", "token_ids", "finish_reason", "tokens", "cumulative_logprob", "score", "unsupported", "calls")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CUMULATIVE_LOGPROB_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    UNSUPPORTED_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    text: str
    reasoning: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    finish_reason: FinishReason
    tokens: _containers.RepeatedCompositeFieldContainer[ScoredToken]
    cumulative_logprob: float
    score: float
    unsupported: _containers.RepeatedScalarFieldContainer[str]
    calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    def __init__(self, text: _Optional[str] = ..., reasoning: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., tokens: _Optional[_Iterable[_Union[ScoredToken, _Mapping]]] = ..., cumulative_logprob: _Optional[float] = ..., score: _Optional[float] = ..., unsupported: _Optional[_Iterable[str]] = ..., calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ...) -> None: ...

class PromptScores(_message.Message):
    __slots__ = ("tokens", "loss", "text")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedCompositeFieldContainer[ScoredToken]
    loss: float
    text: str
    def __init__(self, tokens: _Optional[_Iterable[_Union[ScoredToken, _Mapping]]] = ..., loss: _Optional[float] = ..., text: _Optional[str] = ...) -> None: ...

class Stopping(_message.Message):
    __slots__ = ("max_tokens", "stop", "stop_token_ids", "ignore_eos", "min_tokens", "max_round_tokens", "stop_sequences")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_ROUND_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    ignore_eos: bool
    min_tokens: int
    max_round_tokens: int
    stop_sequences: _containers.RepeatedCompositeFieldContainer[TokenIds]
    def __init__(self, max_tokens: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., ignore_eos: _Optional[bool] = ..., min_tokens: _Optional[int] = ..., max_round_tokens: _Optional[int] = ..., stop_sequences: _Optional[_Iterable[_Union[TokenIds, _Mapping]]] = ...) -> None: ...

class Reductions(_message.Message):
    __slots__ = ("head", "query", "chunk")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    head: Reduce
    query: Reduce
    chunk: Reduce
    def __init__(self, head: _Optional[_Union[Reduce, str]] = ..., query: _Optional[_Union[Reduce, str]] = ..., chunk: _Optional[_Union[Reduce, str]] = ...) -> None: ...

class Numbers(_message.Message):
    __slots__ = ("numbers",)
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, numbers: _Optional[_Iterable[int]] = ...) -> None: ...

class Selections(_message.Message):
    __slots__ = ("numbers", "layers")
    class LayersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Numbers
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Numbers, _Mapping]] = ...) -> None: ...
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    layers: _containers.MessageMap[int, Numbers]
    def __init__(self, numbers: _Optional[_Iterable[int]] = ..., layers: _Optional[_Mapping[int, Numbers]] = ...) -> None: ...

class Routing(_message.Message):
    __slots__ = ("top_k", "reductions", "selections", "allow_partial", "rerank", "min_relevance", "highlight", "half_life_seconds")
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    REDUCTIONS_FIELD_NUMBER: _ClassVar[int]
    SELECTIONS_FIELD_NUMBER: _ClassVar[int]
    ALLOW_PARTIAL_FIELD_NUMBER: _ClassVar[int]
    RERANK_FIELD_NUMBER: _ClassVar[int]
    MIN_RELEVANCE_FIELD_NUMBER: _ClassVar[int]
    HIGHLIGHT_FIELD_NUMBER: _ClassVar[int]
    HALF_LIFE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    top_k: int
    reductions: Reductions
    selections: Selections
    allow_partial: bool
    rerank: bool
    min_relevance: float
    highlight: bool
    half_life_seconds: float
    def __init__(self, top_k: _Optional[int] = ..., reductions: _Optional[_Union[Reductions, _Mapping]] = ..., selections: _Optional[_Union[Selections, _Mapping]] = ..., allow_partial: _Optional[bool] = ..., rerank: _Optional[bool] = ..., min_relevance: _Optional[float] = ..., highlight: _Optional[bool] = ..., half_life_seconds: _Optional[float] = ...) -> None: ...

class Hit(_message.Message):
    __slots__ = ("number", "score", "id")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    number: int
    score: float
    id: str
    def __init__(self, number: _Optional[int] = ..., score: _Optional[float] = ..., id: _Optional[str] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("layer", "hits")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    layer: int
    hits: _containers.RepeatedCompositeFieldContainer[Hit]
    def __init__(self, layer: _Optional[int] = ..., hits: _Optional[_Iterable[_Union[Hit, _Mapping]]] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("selections", "timings")
    SELECTIONS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    selections: _containers.RepeatedCompositeFieldContainer[Selection]
    timings: RoundTimings
    def __init__(self, selections: _Optional[_Iterable[_Union[Selection, _Mapping]]] = ..., timings: _Optional[_Union[RoundTimings, _Mapping]] = ...) -> None: ...

class RoundTimings(_message.Message):
    __slots__ = ("routing_seconds", "prefill_seconds", "decode_seconds")
    ROUTING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DECODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    routing_seconds: float
    prefill_seconds: float
    decode_seconds: float
    def __init__(self, routing_seconds: _Optional[float] = ..., prefill_seconds: _Optional[float] = ..., decode_seconds: _Optional[float] = ...) -> None: ...

class Citation(_message.Message):
    __slots__ = ("id", "number", "text", "title", "span", "page", "metadata", "slide", "sheet", "headings", "time")
    ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TITLE_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    SLIDE_FIELD_NUMBER: _ClassVar[int]
    SHEET_FIELD_NUMBER: _ClassVar[int]
    HEADINGS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    id: str
    number: int
    text: str
    title: str
    span: Span
    page: int
    metadata: _struct_pb2.Struct
    slide: int
    sheet: str
    headings: _containers.RepeatedScalarFieldContainer[str]
    time: _timestamp_pb2.Timestamp
    def __init__(self, id: _Optional[str] = ..., number: _Optional[int] = ..., text: _Optional[str] = ..., title: _Optional[str] = ..., span: _Optional[_Union[Span, _Mapping]] = ..., page: _Optional[int] = ..., metadata: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., slide: _Optional[int] = ..., sheet: _Optional[str] = ..., headings: _Optional[_Iterable[str]] = ..., time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("number", "text", "span")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    number: int
    text: str
    span: Span
    def __init__(self, number: _Optional[int] = ..., text: _Optional[str] = ..., span: _Optional[_Union[Span, _Mapping]] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("text", "span", "sources", "unsupported")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    UNSUPPORTED_FIELD_NUMBER: _ClassVar[int]
    text: str
    span: Span
    sources: _containers.RepeatedCompositeFieldContainer[Source]
    unsupported: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, text: _Optional[str] = ..., span: _Optional[_Union[Span, _Mapping]] = ..., sources: _Optional[_Iterable[_Union[Source, _Mapping]]] = ..., unsupported: _Optional[_Iterable[str]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("prompt_tokens", "completion_tokens", "injected_tokens", "cached_tokens", "moves", "reasoning_tokens")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INJECTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    REASONING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    completion_tokens: int
    injected_tokens: int
    cached_tokens: int
    moves: int
    reasoning_tokens: int
    def __init__(self, prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ..., injected_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., moves: _Optional[int] = ..., reasoning_tokens: _Optional[int] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("first_token_seconds", "prefill_seconds", "decode_seconds", "total_seconds", "queue_seconds", "routing_seconds", "handoff_bytes", "handoff_seconds", "handoff_overlapped_seconds", "paused_seconds", "held_up_seconds")
    FIRST_TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DECODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROUTING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_BYTES_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_OVERLAPPED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HELD_UP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    first_token_seconds: float
    prefill_seconds: float
    decode_seconds: float
    total_seconds: float
    queue_seconds: float
    routing_seconds: float
    handoff_bytes: int
    handoff_seconds: float
    handoff_overlapped_seconds: float
    paused_seconds: float
    held_up_seconds: float
    def __init__(self, first_token_seconds: _Optional[float] = ..., prefill_seconds: _Optional[float] = ..., decode_seconds: _Optional[float] = ..., total_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., routing_seconds: _Optional[float] = ..., handoff_bytes: _Optional[int] = ..., handoff_seconds: _Optional[float] = ..., handoff_overlapped_seconds: _Optional[float] = ..., paused_seconds: _Optional[float] = ..., held_up_seconds: _Optional[float] = ...) -> None: ...

class AskRequest(_message.Message):
    __slots__ = ("question", "bank", "sampling", "stopping", "routing", "max_rounds", "max_injected_tokens", "filter", "system", "history", "session", "priority", "explain", "decoding", "cache_salt", "later", "tools", "continue_last", "user", "remember", "images")
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    BANK_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    ROUTING_FIELD_NUMBER: _ClassVar[int]
    MAX_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    MAX_INJECTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    SYSTEM_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    LATER_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_LAST_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    REMEMBER_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    question: str
    bank: str
    sampling: Sampling
    stopping: Stopping
    routing: Routing
    max_rounds: int
    max_injected_tokens: int
    filter: _struct_pb2.Struct
    system: str
    history: _containers.RepeatedCompositeFieldContainer[Turn]
    session: Session
    priority: int
    explain: bool
    decoding: Decoding
    cache_salt: str
    later: _containers.RepeatedCompositeFieldContainer[Turn]
    tools: Tools
    continue_last: bool
    user: str
    remember: Keeping
    images: _containers.RepeatedCompositeFieldContainer[Image]
    def __init__(self, question: _Optional[str] = ..., bank: _Optional[str] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., stopping: _Optional[_Union[Stopping, _Mapping]] = ..., routing: _Optional[_Union[Routing, _Mapping]] = ..., max_rounds: _Optional[int] = ..., max_injected_tokens: _Optional[int] = ..., filter: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., system: _Optional[str] = ..., history: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ..., session: _Optional[_Union[Session, _Mapping]] = ..., priority: _Optional[int] = ..., explain: _Optional[bool] = ..., decoding: _Optional[_Union[Decoding, _Mapping]] = ..., cache_salt: _Optional[str] = ..., later: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ..., tools: _Optional[_Union[Tools, _Mapping]] = ..., continue_last: _Optional[bool] = ..., user: _Optional[str] = ..., remember: _Optional[_Union[Keeping, _Mapping]] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ...) -> None: ...

class Keeping(_message.Message):
    __slots__ = ("ttl_seconds", "metadata")
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    ttl_seconds: float
    metadata: _struct_pb2.Struct
    def __init__(self, ttl_seconds: _Optional[float] = ..., metadata: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...

class RememberRequest(_message.Message):
    __slots__ = ("bank", "user", "turns", "keeping", "background")
    BANK_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    KEEPING_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    bank: str
    user: str
    turns: _containers.RepeatedCompositeFieldContainer[Turn]
    keeping: Keeping
    background: bool
    def __init__(self, bank: _Optional[str] = ..., user: _Optional[str] = ..., turns: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ..., keeping: _Optional[_Union[Keeping, _Mapping]] = ..., background: _Optional[bool] = ...) -> None: ...

class RememberResponse(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class EmbedRequest(_message.Message):
    __slots__ = ("texts", "bank", "questions")
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    BANK_FIELD_NUMBER: _ClassVar[int]
    QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    bank: str
    questions: bool
    def __init__(self, texts: _Optional[_Iterable[str]] = ..., bank: _Optional[str] = ..., questions: _Optional[bool] = ...) -> None: ...

class Embedding(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, values: _Optional[_Iterable[float]] = ...) -> None: ...

class EmbedResponse(_message.Message):
    __slots__ = ("embeddings", "model", "tokens")
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    embeddings: _containers.RepeatedCompositeFieldContainer[Embedding]
    model: str
    tokens: int
    def __init__(self, embeddings: _Optional[_Iterable[_Union[Embedding, _Mapping]]] = ..., model: _Optional[str] = ..., tokens: _Optional[int] = ...) -> None: ...

class RerankRequest(_message.Message):
    __slots__ = ("question", "texts", "bank")
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    BANK_FIELD_NUMBER: _ClassVar[int]
    question: str
    texts: _containers.RepeatedScalarFieldContainer[str]
    bank: str
    def __init__(self, question: _Optional[str] = ..., texts: _Optional[_Iterable[str]] = ..., bank: _Optional[str] = ...) -> None: ...

class RerankResponse(_message.Message):
    __slots__ = ("logits", "model", "tokens")
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    logits: _containers.RepeatedScalarFieldContainer[float]
    model: str
    tokens: int
    def __init__(self, logits: _Optional[_Iterable[float]] = ..., model: _Optional[str] = ..., tokens: _Optional[int] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("question", "text", "finish_reason", "citations", "rounds", "transcript", "usage", "timings", "notices", "missing_shards", "choices", "prompt", "reasoning", "refusal", "finish_note", "claims", "unsupported", "relevance", "model_fingerprint", "calls", "remembered", "stop_string", "candidates")
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    CITATIONS_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    TRANSCRIPT_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    MISSING_SHARDS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    FINISH_NOTE_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    UNSUPPORTED_FIELD_NUMBER: _ClassVar[int]
    RELEVANCE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    REMEMBERED_FIELD_NUMBER: _ClassVar[int]
    STOP_STRING_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    question: str
    text: str
    finish_reason: FinishReason
    citations: _containers.RepeatedCompositeFieldContainer[Citation]
    rounds: _containers.RepeatedCompositeFieldContainer[Round]
    transcript: str
    usage: Usage
    timings: Timings
    notices: _containers.RepeatedScalarFieldContainer[str]
    missing_shards: _containers.RepeatedScalarFieldContainer[int]
    choices: _containers.RepeatedCompositeFieldContainer[Choice]
    prompt: PromptScores
    reasoning: str
    refusal: str
    finish_note: str
    claims: _containers.RepeatedCompositeFieldContainer[Claim]
    unsupported: _containers.RepeatedScalarFieldContainer[str]
    relevance: float
    model_fingerprint: str
    calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    remembered: _containers.RepeatedScalarFieldContainer[str]
    stop_string: str
    candidates: _containers.RepeatedCompositeFieldContainer[Candidate]
    def __init__(self, question: _Optional[str] = ..., text: _Optional[str] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., citations: _Optional[_Iterable[_Union[Citation, _Mapping]]] = ..., rounds: _Optional[_Iterable[_Union[Round, _Mapping]]] = ..., transcript: _Optional[str] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., notices: _Optional[_Iterable[str]] = ..., missing_shards: _Optional[_Iterable[int]] = ..., choices: _Optional[_Iterable[_Union[Choice, _Mapping]]] = ..., prompt: _Optional[_Union[PromptScores, _Mapping]] = ..., reasoning: _Optional[str] = ..., refusal: _Optional[str] = ..., finish_note: _Optional[str] = ..., claims: _Optional[_Iterable[_Union[Claim, _Mapping]]] = ..., unsupported: _Optional[_Iterable[str]] = ..., relevance: _Optional[float] = ..., model_fingerprint: _Optional[str] = ..., calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., remembered: _Optional[_Iterable[str]] = ..., stop_string: _Optional[str] = ..., candidates: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ...) -> None: ...

class Candidate(_message.Message):
    __slots__ = ("number", "id", "routed_rank", "second_rank", "reranked_rank", "logit", "rank")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ROUTED_RANK_FIELD_NUMBER: _ClassVar[int]
    SECOND_RANK_FIELD_NUMBER: _ClassVar[int]
    RERANKED_RANK_FIELD_NUMBER: _ClassVar[int]
    LOGIT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    number: int
    id: str
    routed_rank: int
    second_rank: int
    reranked_rank: int
    logit: float
    rank: int
    def __init__(self, number: _Optional[int] = ..., id: _Optional[str] = ..., routed_rank: _Optional[int] = ..., second_rank: _Optional[int] = ..., reranked_rank: _Optional[int] = ..., logit: _Optional[float] = ..., rank: _Optional[int] = ...) -> None: ...

class AskResponse(_message.Message):
    __slots__ = ("notice", "round", "citation", "text", "answer", "reasoning", "claim", "call", "usage", "choice", "tokens")
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CITATION_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    notice: str
    round: Round
    citation: Citation
    text: str
    answer: Answer
    reasoning: str
    claim: Claim
    call: ToolCall
    usage: Usage
    choice: int
    tokens: _containers.RepeatedCompositeFieldContainer[ScoredToken]
    def __init__(self, notice: _Optional[str] = ..., round: _Optional[_Union[Round, _Mapping]] = ..., citation: _Optional[_Union[Citation, _Mapping]] = ..., text: _Optional[str] = ..., answer: _Optional[_Union[Answer, _Mapping]] = ..., reasoning: _Optional[str] = ..., claim: _Optional[_Union[Claim, _Mapping]] = ..., call: _Optional[_Union[ToolCall, _Mapping]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., choice: _Optional[int] = ..., tokens: _Optional[_Iterable[_Union[ScoredToken, _Mapping]]] = ...) -> None: ...

class BatchAskRequest(_message.Message):
    __slots__ = ("requests", "concurrency")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[AskRequest]
    concurrency: int
    def __init__(self, requests: _Optional[_Iterable[_Union[AskRequest, _Mapping]]] = ..., concurrency: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class BatchAskResponse(_message.Message):
    __slots__ = ("index", "answer", "failure")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    index: int
    answer: Answer
    failure: Failure
    def __init__(self, index: _Optional[int] = ..., answer: _Optional[_Union[Answer, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class SearchRequest(_message.Message):
    __slots__ = ("question", "bank", "limit", "routing", "filter", "explain", "max_rounds", "cache_salt", "user")
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    BANK_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    ROUTING_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    MAX_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    question: str
    bank: str
    limit: int
    routing: Routing
    filter: _struct_pb2.Struct
    explain: bool
    max_rounds: int
    cache_salt: str
    user: str
    def __init__(self, question: _Optional[str] = ..., bank: _Optional[str] = ..., limit: _Optional[int] = ..., routing: _Optional[_Union[Routing, _Mapping]] = ..., filter: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., explain: _Optional[bool] = ..., max_rounds: _Optional[int] = ..., cache_salt: _Optional[str] = ..., user: _Optional[str] = ...) -> None: ...

class SearchHit(_message.Message):
    __slots__ = ("id", "number", "score", "text", "title", "span", "page", "metadata", "slide", "sheet", "headings", "time")
    ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TITLE_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    SLIDE_FIELD_NUMBER: _ClassVar[int]
    SHEET_FIELD_NUMBER: _ClassVar[int]
    HEADINGS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    id: str
    number: int
    score: float
    text: str
    title: str
    span: Span
    page: int
    metadata: _struct_pb2.Struct
    slide: int
    sheet: str
    headings: _containers.RepeatedScalarFieldContainer[str]
    time: _timestamp_pb2.Timestamp
    def __init__(self, id: _Optional[str] = ..., number: _Optional[int] = ..., score: _Optional[float] = ..., text: _Optional[str] = ..., title: _Optional[str] = ..., span: _Optional[_Union[Span, _Mapping]] = ..., page: _Optional[int] = ..., metadata: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., slide: _Optional[int] = ..., sheet: _Optional[str] = ..., headings: _Optional[_Iterable[str]] = ..., time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class SearchResponse(_message.Message):
    __slots__ = ("hits", "notices", "missing_shards", "rounds", "router_hits")
    HITS_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    MISSING_SHARDS_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    ROUTER_HITS_FIELD_NUMBER: _ClassVar[int]
    hits: _containers.RepeatedCompositeFieldContainer[SearchHit]
    notices: _containers.RepeatedScalarFieldContainer[str]
    missing_shards: _containers.RepeatedScalarFieldContainer[int]
    rounds: _containers.RepeatedCompositeFieldContainer[Round]
    router_hits: _containers.RepeatedCompositeFieldContainer[Hit]
    def __init__(self, hits: _Optional[_Iterable[_Union[SearchHit, _Mapping]]] = ..., notices: _Optional[_Iterable[str]] = ..., missing_shards: _Optional[_Iterable[int]] = ..., rounds: _Optional[_Iterable[_Union[Round, _Mapping]]] = ..., router_hits: _Optional[_Iterable[_Union[Hit, _Mapping]]] = ...) -> None: ...

class TokenIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("start", "end")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class Memory(_message.Message):
    __slots__ = ("bank", "spans", "routing", "filter")
    BANK_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    ROUTING_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    bank: str
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    routing: Routing
    filter: _struct_pb2.Struct
    def __init__(self, bank: _Optional[str] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., routing: _Optional[_Union[Routing, _Mapping]] = ..., filter: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...

class Chat(_message.Message):
    __slots__ = ("system", "history", "message", "later", "tools", "continue_last", "images")
    SYSTEM_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    LATER_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_LAST_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    system: str
    history: _containers.RepeatedCompositeFieldContainer[Turn]
    message: str
    later: _containers.RepeatedCompositeFieldContainer[Turn]
    tools: Tools
    continue_last: bool
    images: _containers.RepeatedCompositeFieldContainer[Image]
    def __init__(self, system: _Optional[str] = ..., history: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ..., message: _Optional[str] = ..., later: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ..., tools: _Optional[_Union[Tools, _Mapping]] = ..., continue_last: _Optional[bool] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ...) -> None: ...

class GenerateRequest(_message.Message):
    __slots__ = ("text", "token_ids", "chat", "parse_control_tokens", "memory", "sampling", "stopping", "session", "priority", "decoding", "cache_salt", "truncate_prompt_tokens")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    PARSE_CONTROL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    text: str
    token_ids: TokenIds
    chat: Chat
    parse_control_tokens: bool
    memory: Memory
    sampling: Sampling
    stopping: Stopping
    session: Session
    priority: int
    decoding: Decoding
    cache_salt: str
    truncate_prompt_tokens: int
    def __init__(self, text: _Optional[str] = ..., token_ids: _Optional[_Union[TokenIds, _Mapping]] = ..., chat: _Optional[_Union[Chat, _Mapping]] = ..., parse_control_tokens: _Optional[bool] = ..., memory: _Optional[_Union[Memory, _Mapping]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., stopping: _Optional[_Union[Stopping, _Mapping]] = ..., session: _Optional[_Union[Session, _Mapping]] = ..., priority: _Optional[int] = ..., decoding: _Optional[_Union[Decoding, _Mapping]] = ..., cache_salt: _Optional[str] = ..., truncate_prompt_tokens: _Optional[int] = ...) -> None: ...

class TokenizeRequest(_message.Message):
    __slots__ = ("text", "chat", "parse_control_tokens", "bare", "with_pieces")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    PARSE_CONTROL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BARE_FIELD_NUMBER: _ClassVar[int]
    WITH_PIECES_FIELD_NUMBER: _ClassVar[int]
    text: str
    chat: Chat
    parse_control_tokens: bool
    bare: bool
    with_pieces: bool
    def __init__(self, text: _Optional[str] = ..., chat: _Optional[_Union[Chat, _Mapping]] = ..., parse_control_tokens: _Optional[bool] = ..., bare: _Optional[bool] = ..., with_pieces: _Optional[bool] = ...) -> None: ...

class TokenizeResponse(_message.Message):
    __slots__ = ("token_ids", "max_model_len", "pieces")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    max_model_len: int
    pieces: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., max_model_len: _Optional[int] = ..., pieces: _Optional[_Iterable[str]] = ...) -> None: ...

class DetokenizeRequest(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class DetokenizeResponse(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class Delta(_message.Message):
    __slots__ = ("token_ids", "text", "choice", "reasoning", "tokens", "call")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    text: str
    choice: int
    reasoning: str
    tokens: _containers.RepeatedCompositeFieldContainer[ScoredToken]
    call: ToolCall
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., text: _Optional[str] = ..., choice: _Optional[int] = ..., reasoning: _Optional[str] = ..., tokens: _Optional[_Iterable[_Union[ScoredToken, _Mapping]]] = ..., call: _Optional[_Union[ToolCall, _Mapping]] = ...) -> None: ...

class Completion(_message.Message):
    __slots__ = ("text", "token_ids", "finish_reason", "usage", "timings", "missing_shards", "choices", "prompt", "reasoning", "model_fingerprint", "calls", "stop_string")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    MISSING_SHARDS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    MODEL_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    STOP_STRING_FIELD_NUMBER: _ClassVar[int]
    text: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    missing_shards: _containers.RepeatedScalarFieldContainer[int]
    choices: _containers.RepeatedCompositeFieldContainer[Choice]
    prompt: PromptScores
    reasoning: str
    model_fingerprint: str
    calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    stop_string: str
    def __init__(self, text: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., missing_shards: _Optional[_Iterable[int]] = ..., choices: _Optional[_Iterable[_Union[Choice, _Mapping]]] = ..., prompt: _Optional[_Union[PromptScores, _Mapping]] = ..., reasoning: _Optional[str] = ..., model_fingerprint: _Optional[str] = ..., calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., stop_string: _Optional[str] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("notice", "round", "delta", "completion", "usage")
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    notice: str
    round: Round
    delta: Delta
    completion: Completion
    usage: Usage
    def __init__(self, notice: _Optional[str] = ..., round: _Optional[_Union[Round, _Mapping]] = ..., delta: _Optional[_Union[Delta, _Mapping]] = ..., completion: _Optional[_Union[Completion, _Mapping]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ...) -> None: ...

class Document(_message.Message):
    __slots__ = ("id", "text", "title", "source", "derived_id", "page_starts", "metadata", "origin", "markdown", "slides", "sheet", "time", "expires")
    ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TITLE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DERIVED_ID_FIELD_NUMBER: _ClassVar[int]
    PAGE_STARTS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    MARKDOWN_FIELD_NUMBER: _ClassVar[int]
    SLIDES_FIELD_NUMBER: _ClassVar[int]
    SHEET_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    id: str
    text: str
    title: str
    source: str
    derived_id: bool
    page_starts: _containers.RepeatedScalarFieldContainer[int]
    metadata: _struct_pb2.Struct
    origin: Origin
    markdown: bool
    slides: bool
    sheet: str
    time: _timestamp_pb2.Timestamp
    expires: _timestamp_pb2.Timestamp
    def __init__(self, id: _Optional[str] = ..., text: _Optional[str] = ..., title: _Optional[str] = ..., source: _Optional[str] = ..., derived_id: _Optional[bool] = ..., page_starts: _Optional[_Iterable[int]] = ..., metadata: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., origin: _Optional[_Union[Origin, _Mapping]] = ..., markdown: _Optional[bool] = ..., slides: _Optional[bool] = ..., sheet: _Optional[str] = ..., time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., expires: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class Origin(_message.Message):
    __slots__ = ("file", "metadata_keys", "digest")
    FILE_FIELD_NUMBER: _ClassVar[int]
    METADATA_KEYS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    file: str
    metadata_keys: _containers.RepeatedScalarFieldContainer[str]
    digest: str
    def __init__(self, file: _Optional[str] = ..., metadata_keys: _Optional[_Iterable[str]] = ..., digest: _Optional[str] = ...) -> None: ...

class BankSettings(_message.Message):
    __slots__ = ("passage_tokens", "cosine", "router_layers", "encoder", "reranker", "english_reranker")
    PASSAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COSINE_FIELD_NUMBER: _ClassVar[int]
    ROUTER_LAYERS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    RERANKER_FIELD_NUMBER: _ClassVar[int]
    ENGLISH_RERANKER_FIELD_NUMBER: _ClassVar[int]
    passage_tokens: int
    cosine: bool
    router_layers: _containers.RepeatedScalarFieldContainer[int]
    encoder: str
    reranker: str
    english_reranker: str
    def __init__(self, passage_tokens: _Optional[int] = ..., cosine: _Optional[bool] = ..., router_layers: _Optional[_Iterable[int]] = ..., encoder: _Optional[str] = ..., reranker: _Optional[str] = ..., english_reranker: _Optional[str] = ...) -> None: ...

class PutDocumentsRequest(_message.Message):
    __slots__ = ("bank", "settings", "background", "documents", "dry_run", "ttl_seconds")
    BANK_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    bank: str
    settings: BankSettings
    background: bool
    documents: _containers.RepeatedCompositeFieldContainer[Document]
    dry_run: bool
    ttl_seconds: float
    def __init__(self, bank: _Optional[str] = ..., settings: _Optional[_Union[BankSettings, _Mapping]] = ..., background: _Optional[bool] = ..., documents: _Optional[_Iterable[_Union[Document, _Mapping]]] = ..., dry_run: _Optional[bool] = ..., ttl_seconds: _Optional[float] = ...) -> None: ...

class Conflict(_message.Message):
    __slots__ = ("id", "held_by")
    ID_FIELD_NUMBER: _ClassVar[int]
    HELD_BY_FIELD_NUMBER: _ClassVar[int]
    id: str
    held_by: str
    def __init__(self, id: _Optional[str] = ..., held_by: _Optional[str] = ...) -> None: ...

class PutDocumentsResponse(_message.Message):
    __slots__ = ("added", "replaced", "unchanged", "conflicts", "version")
    ADDED_FIELD_NUMBER: _ClassVar[int]
    REPLACED_FIELD_NUMBER: _ClassVar[int]
    UNCHANGED_FIELD_NUMBER: _ClassVar[int]
    CONFLICTS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    added: int
    replaced: int
    unchanged: int
    conflicts: _containers.RepeatedCompositeFieldContainer[Conflict]
    version: int
    def __init__(self, added: _Optional[int] = ..., replaced: _Optional[int] = ..., unchanged: _Optional[int] = ..., conflicts: _Optional[_Iterable[_Union[Conflict, _Mapping]]] = ..., version: _Optional[int] = ...) -> None: ...

class GetDocumentRequest(_message.Message):
    __slots__ = ("bank", "id")
    BANK_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    bank: str
    id: str
    def __init__(self, bank: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class GetDocumentResponse(_message.Message):
    __slots__ = ("document", "numbers")
    DOCUMENT_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    document: Document
    numbers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, document: _Optional[_Union[Document, _Mapping]] = ..., numbers: _Optional[_Iterable[int]] = ...) -> None: ...

class ListDocumentsRequest(_message.Message):
    __slots__ = ("bank", "source", "ids_only", "after", "limit", "passages", "filter", "origins", "files", "match")
    BANK_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    IDS_ONLY_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    PASSAGES_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    MATCH_FIELD_NUMBER: _ClassVar[int]
    bank: str
    source: str
    ids_only: bool
    after: int
    limit: int
    passages: bool
    filter: _struct_pb2.Struct
    origins: bool
    files: _containers.RepeatedScalarFieldContainer[str]
    match: str
    def __init__(self, bank: _Optional[str] = ..., source: _Optional[str] = ..., ids_only: _Optional[bool] = ..., after: _Optional[int] = ..., limit: _Optional[int] = ..., passages: _Optional[bool] = ..., filter: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., origins: _Optional[bool] = ..., files: _Optional[_Iterable[str]] = ..., match: _Optional[str] = ...) -> None: ...

class ListDocumentsResponse(_message.Message):
    __slots__ = ("documents", "cursor", "last", "passages")
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    PASSAGES_FIELD_NUMBER: _ClassVar[int]
    documents: _containers.RepeatedCompositeFieldContainer[Document]
    cursor: int
    last: bool
    passages: _containers.RepeatedCompositeFieldContainer[Citation]
    def __init__(self, documents: _Optional[_Iterable[_Union[Document, _Mapping]]] = ..., cursor: _Optional[int] = ..., last: _Optional[bool] = ..., passages: _Optional[_Iterable[_Union[Citation, _Mapping]]] = ...) -> None: ...

class DeleteDocumentsRequest(_message.Message):
    __slots__ = ("bank", "ids", "background", "filter")
    BANK_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    bank: str
    ids: _containers.RepeatedScalarFieldContainer[str]
    background: bool
    filter: _struct_pb2.Struct
    def __init__(self, bank: _Optional[str] = ..., ids: _Optional[_Iterable[str]] = ..., background: _Optional[bool] = ..., filter: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...

class DeleteDocumentsResponse(_message.Message):
    __slots__ = ("deleted",)
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    def __init__(self, deleted: _Optional[int] = ...) -> None: ...

class CreateBankRequest(_message.Message):
    __slots__ = ("name", "settings")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    name: str
    settings: BankSettings
    def __init__(self, name: _Optional[str] = ..., settings: _Optional[_Union[BankSettings, _Mapping]] = ...) -> None: ...

class CreateBankResponse(_message.Message):
    __slots__ = ("bank",)
    BANK_FIELD_NUMBER: _ClassVar[int]
    bank: BankStatus
    def __init__(self, bank: _Optional[_Union[BankStatus, _Mapping]] = ...) -> None: ...

class ListBanksRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListBanksResponse(_message.Message):
    __slots__ = ("banks",)
    BANKS_FIELD_NUMBER: _ClassVar[int]
    banks: _containers.RepeatedCompositeFieldContainer[BankStatus]
    def __init__(self, banks: _Optional[_Iterable[_Union[BankStatus, _Mapping]]] = ...) -> None: ...

class DeleteBankRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DeleteBankResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CompactBankRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class CompactBankResponse(_message.Message):
    __slots__ = ("segments", "bytes")
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    segments: int
    bytes: int
    def __init__(self, segments: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class ReindexBankRequest(_message.Message):
    __slots__ = ("name", "settings", "background", "cancel")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    name: str
    settings: BankSettings
    background: bool
    cancel: bool
    def __init__(self, name: _Optional[str] = ..., settings: _Optional[_Union[BankSettings, _Mapping]] = ..., background: _Optional[bool] = ..., cancel: _Optional[bool] = ...) -> None: ...

class ReindexBankResponse(_message.Message):
    __slots__ = ("bank",)
    BANK_FIELD_NUMBER: _ClassVar[int]
    bank: BankStatus
    def __init__(self, bank: _Optional[_Union[BankStatus, _Mapping]] = ...) -> None: ...

class SnapshotBankRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class SnapshotBankResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class RestoreBankRequest(_message.Message):
    __slots__ = ("name", "replace", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    replace: bool
    data: bytes
    def __init__(self, name: _Optional[str] = ..., replace: _Optional[bool] = ..., data: _Optional[bytes] = ...) -> None: ...

class RestoreBankResponse(_message.Message):
    __slots__ = ("bank",)
    BANK_FIELD_NUMBER: _ClassVar[int]
    bank: BankStatus
    def __init__(self, bank: _Optional[_Union[BankStatus, _Mapping]] = ...) -> None: ...

class ShardStatus(_message.Message):
    __slots__ = ("shard", "state", "chunks", "healthy_replicas")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    HEALTHY_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    shard: int
    state: ShardState
    chunks: int
    healthy_replicas: int
    def __init__(self, shard: _Optional[int] = ..., state: _Optional[_Union[ShardState, str]] = ..., chunks: _Optional[int] = ..., healthy_replicas: _Optional[int] = ...) -> None: ...

class AddShardRequest(_message.Message):
    __slots__ = ("nodes", "background")
    NODES_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedScalarFieldContainer[str]
    background: bool
    def __init__(self, nodes: _Optional[_Iterable[str]] = ..., background: _Optional[bool] = ...) -> None: ...

class AddShardResponse(_message.Message):
    __slots__ = ("shard",)
    SHARD_FIELD_NUMBER: _ClassVar[int]
    shard: ShardStatus
    def __init__(self, shard: _Optional[_Union[ShardStatus, _Mapping]] = ...) -> None: ...

class DrainShardRequest(_message.Message):
    __slots__ = ("shard", "background")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    shard: int
    background: bool
    def __init__(self, shard: _Optional[int] = ..., background: _Optional[bool] = ...) -> None: ...

class DrainShardResponse(_message.Message):
    __slots__ = ("shard",)
    SHARD_FIELD_NUMBER: _ClassVar[int]
    shard: ShardStatus
    def __init__(self, shard: _Optional[_Union[ShardStatus, _Mapping]] = ...) -> None: ...

class EngineStats(_message.Message):
    __slots__ = ("prefix_cache_queries", "prefix_cache_hits", "prefix_cache_hit_rate", "cache_bytes", "cache_capacity_bytes", "cache_evictions", "sessions", "steps", "chunked_steps", "shared_cache_hits", "shared_cache_errors", "pooled_cache_queries", "pooled_cache_hits", "overtakes", "encoding_yields", "requests_delayed", "requests_refused", "swaps", "recomputes", "copied_blocks", "handoff_bytes", "hedged_reads", "draft_tokens", "accepted_tokens", "batched_requests", "batch_fill", "requests_shed", "saturation")
    PREFIX_CACHE_QUERIES_FIELD_NUMBER: _ClassVar[int]
    PREFIX_CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    PREFIX_CACHE_HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    CHUNKED_STEPS_FIELD_NUMBER: _ClassVar[int]
    SHARED_CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    SHARED_CACHE_ERRORS_FIELD_NUMBER: _ClassVar[int]
    POOLED_CACHE_QUERIES_FIELD_NUMBER: _ClassVar[int]
    POOLED_CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    OVERTAKES_FIELD_NUMBER: _ClassVar[int]
    ENCODING_YIELDS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_DELAYED_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_REFUSED_FIELD_NUMBER: _ClassVar[int]
    SWAPS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTES_FIELD_NUMBER: _ClassVar[int]
    COPIED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_BYTES_FIELD_NUMBER: _ClassVar[int]
    HEDGED_READS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BATCHED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    BATCH_FILL_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_SHED_FIELD_NUMBER: _ClassVar[int]
    SATURATION_FIELD_NUMBER: _ClassVar[int]
    prefix_cache_queries: int
    prefix_cache_hits: int
    prefix_cache_hit_rate: float
    cache_bytes: int
    cache_capacity_bytes: int
    cache_evictions: int
    sessions: int
    steps: int
    chunked_steps: int
    shared_cache_hits: int
    shared_cache_errors: int
    pooled_cache_queries: int
    pooled_cache_hits: int
    overtakes: int
    encoding_yields: int
    requests_delayed: int
    requests_refused: int
    swaps: int
    recomputes: int
    copied_blocks: int
    handoff_bytes: int
    hedged_reads: int
    draft_tokens: int
    accepted_tokens: int
    batched_requests: int
    batch_fill: float
    requests_shed: int
    saturation: float
    def __init__(self, prefix_cache_queries: _Optional[int] = ..., prefix_cache_hits: _Optional[int] = ..., prefix_cache_hit_rate: _Optional[float] = ..., cache_bytes: _Optional[int] = ..., cache_capacity_bytes: _Optional[int] = ..., cache_evictions: _Optional[int] = ..., sessions: _Optional[int] = ..., steps: _Optional[int] = ..., chunked_steps: _Optional[int] = ..., shared_cache_hits: _Optional[int] = ..., shared_cache_errors: _Optional[int] = ..., pooled_cache_queries: _Optional[int] = ..., pooled_cache_hits: _Optional[int] = ..., overtakes: _Optional[int] = ..., encoding_yields: _Optional[int] = ..., requests_delayed: _Optional[int] = ..., requests_refused: _Optional[int] = ..., swaps: _Optional[int] = ..., recomputes: _Optional[int] = ..., copied_blocks: _Optional[int] = ..., handoff_bytes: _Optional[int] = ..., hedged_reads: _Optional[int] = ..., draft_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ..., batched_requests: _Optional[int] = ..., batch_fill: _Optional[float] = ..., requests_shed: _Optional[int] = ..., saturation: _Optional[float] = ...) -> None: ...

class GetCacheStatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetCacheStatsResponse(_message.Message):
    __slots__ = ("prefill", "decode", "affinity_hits")
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    AFFINITY_HITS_FIELD_NUMBER: _ClassVar[int]
    prefill: EngineStats
    decode: EngineStats
    affinity_hits: int
    def __init__(self, prefill: _Optional[_Union[EngineStats, _Mapping]] = ..., decode: _Optional[_Union[EngineStats, _Mapping]] = ..., affinity_hits: _Optional[int] = ...) -> None: ...

class ResetCacheRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResetCacheResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EvictSessionRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class EvictSessionResponse(_message.Message):
    __slots__ = ("found",)
    FOUND_FIELD_NUMBER: _ClassVar[int]
    found: bool
    def __init__(self, found: _Optional[bool] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class NodeStatus(_message.Message):
    __slots__ = ("role", "address", "pid", "healthy", "problem", "device", "kv_blocks_in_use", "kv_blocks_total", "requests_running", "requests_waiting", "shard", "chunks", "stats", "memory_stats", "arithmetic", "kv_transport", "load_tokens", "kv_tokens_total", "model")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    HEALTHY_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCKS_IN_USE_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCKS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_RUNNING_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_WAITING_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_STATS_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    KV_TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    LOAD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    role: str
    address: str
    pid: int
    healthy: bool
    problem: str
    device: str
    kv_blocks_in_use: int
    kv_blocks_total: int
    requests_running: int
    requests_waiting: int
    shard: int
    chunks: int
    stats: EngineStats
    memory_stats: MemoryStats
    arithmetic: str
    kv_transport: str
    load_tokens: int
    kv_tokens_total: int
    model: str
    def __init__(self, role: _Optional[str] = ..., address: _Optional[str] = ..., pid: _Optional[int] = ..., healthy: _Optional[bool] = ..., problem: _Optional[str] = ..., device: _Optional[str] = ..., kv_blocks_in_use: _Optional[int] = ..., kv_blocks_total: _Optional[int] = ..., requests_running: _Optional[int] = ..., requests_waiting: _Optional[int] = ..., shard: _Optional[int] = ..., chunks: _Optional[int] = ..., stats: _Optional[_Union[EngineStats, _Mapping]] = ..., memory_stats: _Optional[_Union[MemoryStats, _Mapping]] = ..., arithmetic: _Optional[str] = ..., kv_transport: _Optional[str] = ..., load_tokens: _Optional[int] = ..., kv_tokens_total: _Optional[int] = ..., model: _Optional[str] = ...) -> None: ...

class ProfileNodeRequest(_message.Message):
    __slots__ = ("node", "seconds")
    NODE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    node: str
    seconds: float
    def __init__(self, node: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class ProfileNodeResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class MemoryStats(_message.Message):
    __slots__ = ("segment_bytes", "queries", "scan_seconds", "fetch_bytes", "scans")
    SEGMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    SCAN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FETCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    SCANS_FIELD_NUMBER: _ClassVar[int]
    segment_bytes: int
    queries: int
    scan_seconds: float
    fetch_bytes: int
    scans: int
    def __init__(self, segment_bytes: _Optional[int] = ..., queries: _Optional[int] = ..., scan_seconds: _Optional[float] = ..., fetch_bytes: _Optional[int] = ..., scans: _Optional[int] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("stage", "done_tokens", "total_tokens")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    DONE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    stage: str
    done_tokens: int
    total_tokens: int
    def __init__(self, stage: _Optional[str] = ..., done_tokens: _Optional[int] = ..., total_tokens: _Optional[int] = ...) -> None: ...

class BankStatus(_message.Message):
    __slots__ = ("name", "uuid", "settings", "documents", "passages", "pending_passages", "failed_passages", "version", "visible_version", "router", "progress", "problem", "model", "needs_reindex", "lagging_replicas")
    NAME_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    PASSAGES_FIELD_NUMBER: _ClassVar[int]
    PENDING_PASSAGES_FIELD_NUMBER: _ClassVar[int]
    FAILED_PASSAGES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    VISIBLE_VERSION_FIELD_NUMBER: _ClassVar[int]
    ROUTER_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NEEDS_REINDEX_FIELD_NUMBER: _ClassVar[int]
    LAGGING_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    name: str
    uuid: str
    settings: BankSettings
    documents: int
    passages: int
    pending_passages: int
    failed_passages: int
    version: int
    visible_version: int
    router: str
    progress: Progress
    problem: str
    model: str
    needs_reindex: bool
    lagging_replicas: int
    def __init__(self, name: _Optional[str] = ..., uuid: _Optional[str] = ..., settings: _Optional[_Union[BankSettings, _Mapping]] = ..., documents: _Optional[int] = ..., passages: _Optional[int] = ..., pending_passages: _Optional[int] = ..., failed_passages: _Optional[int] = ..., version: _Optional[int] = ..., visible_version: _Optional[int] = ..., router: _Optional[str] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., problem: _Optional[str] = ..., model: _Optional[str] = ..., needs_reindex: _Optional[bool] = ..., lagging_replicas: _Optional[int] = ...) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("ready", "model", "nodes", "banks", "shards", "adapters", "warnings", "next_model")
    READY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    BANKS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    NEXT_MODEL_FIELD_NUMBER: _ClassVar[int]
    ready: bool
    model: str
    nodes: _containers.RepeatedCompositeFieldContainer[NodeStatus]
    banks: _containers.RepeatedCompositeFieldContainer[BankStatus]
    shards: _containers.RepeatedCompositeFieldContainer[ShardStatus]
    adapters: _containers.RepeatedScalarFieldContainer[str]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    next_model: str
    def __init__(self, ready: _Optional[bool] = ..., model: _Optional[str] = ..., nodes: _Optional[_Iterable[_Union[NodeStatus, _Mapping]]] = ..., banks: _Optional[_Iterable[_Union[BankStatus, _Mapping]]] = ..., shards: _Optional[_Iterable[_Union[ShardStatus, _Mapping]]] = ..., adapters: _Optional[_Iterable[str]] = ..., warnings: _Optional[_Iterable[str]] = ..., next_model: _Optional[str] = ...) -> None: ...
