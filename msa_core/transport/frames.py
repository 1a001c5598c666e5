"""Tensors on the wire, without torch: raw bytes in frames, and frames in messages of bounded size."""

import math
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import NamedTuple, TypeVar

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import node

# Tensors and snapshots travel in pieces of this size, well below gRPC's default limit of 4 MiB.
FRAME_BYTES = 1 << 20

Parcel = TypeVar("Parcel", node.AppendRequest, node.ExportResponse, node.ScoreRequest, node.FetchResponse)

_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "int64": 8}
_CODES = {dtype: getattr(node, f"DATA_TYPE_{dtype.upper()}") for dtype in _ITEM_BYTES}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_MAX_RANK = 8
_MAX_EXTENT = 1 << 31


class RawTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: memoryview


def describe_tensor(tensor: RawTensor) -> node.TensorFrame:
    """Its first frame, without data."""
    if tensor.dtype not in _CODES:
        raise InvalidArgument(f"a tensor has the unknown dtype {quoted(tensor.dtype)}")
    return node.TensorFrame(dtype=_CODES[tensor.dtype], shape=tensor.shape)


def read_description(frame: node.TensorFrame) -> tuple[str, tuple[int, ...], int]:
    """A tensor's dtype, shape and bytes, from its first frame."""
    if frame.dtype not in _DTYPES:
        raise InvalidArgument(f"a tensor has the unknown dtype {frame.dtype}")
    if len(frame.shape) > _MAX_RANK or not all(0 < extent < _MAX_EXTENT for extent in frame.shape):
        raise InvalidArgument(f"a tensor has the impossible shape {list(frame.shape)[: _MAX_RANK + 1]}")
    dtype = _DTYPES[frame.dtype]
    return dtype, tuple(frame.shape), math.prod(frame.shape) * _ITEM_BYTES[dtype]


def split(tensor: RawTensor) -> Iterator[node.TensorFrame]:
    first = describe_tensor(tensor)
    first.data = bytes(tensor.data[:FRAME_BYTES])
    yield first
    for start in range(FRAME_BYTES, len(tensor.data), FRAME_BYTES):
        yield node.TensorFrame(data=bytes(tensor.data[start : start + FRAME_BYTES]))


def parcel(head: Parcel, tensors: Iterable[RawTensor]) -> Iterator[Parcel]:
    """`head` with the first frames added, then as many more messages as the rest need."""
    message, size = head, 0
    for tensor in tensors:
        for frame in split(tensor):
            length = frame.ByteSize()
            if size and size + length > FRAME_BYTES:
                yield message
                message, size = type(head)(), 0
            message.frames.append(frame)
            size += length
    yield message


async def open_parcel(messages: AsyncIterator[Parcel]) -> tuple[Parcel, list[RawTensor]]:
    """The first message of a stream, and every tensor in it."""
    head, reader, tensors = None, FrameReader(), []
    async for message in messages:
        head = message if head is None else head
        tensors += reader.feed(message.frames)
    if head is None or reader.incomplete:
        raise InvalidArgument("the stream ended before its tensors were complete")
    return head, tensors


class FrameReader:
    """Checks frames and joins them. Memory grows with the bytes received, not the shape claimed."""

    def __init__(self) -> None:
        self._dtype = ""
        self._shape: tuple[int, ...] = ()
        self._data = bytearray()
        self._missing = 0

    @property
    def incomplete(self) -> bool:
        return self._missing > 0

    def feed(self, frames: Iterable[node.TensorFrame]) -> list[RawTensor]:
        """The tensors that these frames complete."""
        tensors = []
        for frame in frames:
            if not self.incomplete:
                self._dtype, self._shape, self._missing = read_description(frame)
                self._data = bytearray()
            elif frame.dtype or frame.shape:
                raise InvalidArgument(f"a tensor began while the last one lacked {self._missing} bytes")
            data = frame.data
            if len(data) > self._missing:
                raise InvalidArgument(f"a tensor has more bytes than its shape {list(self._shape)} holds")
            self._data += data
            self._missing -= len(data)
            if not self.incomplete:
                tensors.append(RawTensor(self._dtype, self._shape, memoryview(self._data)))
        return tensors
