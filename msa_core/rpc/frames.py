"""Tensors on the wire: raw bytes in frames, and frames in messages of bounded size."""

import math
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from msa_core.errors import InvalidArgument
from msa_core.proto import node
from msa_core.rpc.services import FRAME_BYTES

Parcel = TypeVar("Parcel", node.AppendRequest, node.ScoreRequest, node.FetchResponse, node.PrefillResponse)

_CODES = {
    torch.float32: node.DATA_TYPE_FLOAT32,
    torch.float16: node.DATA_TYPE_FLOAT16,
    torch.bfloat16: node.DATA_TYPE_BFLOAT16,
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_MAX_RANK = 8
_MAX_EXTENT = 1 << 31


def frames_of(tensor: Tensor) -> Iterator[node.TensorFrame]:
    data = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    yield node.TensorFrame(dtype=_CODES[tensor.dtype], shape=tensor.shape, data=data[:FRAME_BYTES].tobytes())
    for start in range(FRAME_BYTES, len(data), FRAME_BYTES):
        yield node.TensorFrame(data=data[start : start + FRAME_BYTES].tobytes())


def pack(head: Parcel, tensors: Iterable[Tensor]) -> list[Parcel]:
    """`head` with the first frames added, then as many more messages as the rest need."""
    messages, size = [head], 0
    for tensor in tensors:
        for frame in frames_of(tensor):
            length = frame.ByteSize()
            if size and size + length > FRAME_BYTES:
                messages.append(type(head)())
                size = 0
            messages[-1].frames.append(frame)
            size += length
    return messages


async def unpack(messages: AsyncIterator[Parcel]) -> tuple[Parcel, list[Tensor]]:
    """The first message of a stream, and every tensor in it."""
    head, reader, tensors = None, TensorReader(), []
    async for message in messages:
        head = message if head is None else head
        tensors += reader.feed(message.frames)
    if head is None or reader.incomplete:
        raise InvalidArgument("the stream ended before its tensors were complete")
    return head, tensors


class TensorReader:
    """Checks frames and joins them. Memory grows with the bytes received, not the shape claimed."""

    def __init__(self) -> None:
        self._dtype = torch.float32
        self._shape: tuple[int, ...] = ()
        self._data = bytearray()
        self._missing = 0

    @property
    def incomplete(self) -> bool:
        return self._missing > 0

    def feed(self, frames: Iterable[node.TensorFrame]) -> list[Tensor]:
        """The tensors that these frames complete."""
        tensors = []
        for frame in frames:
            if not self.incomplete:
                self._begin(frame)
            elif frame.dtype or frame.shape:
                raise InvalidArgument(f"a tensor began while the last one lacked {self._missing} bytes")
            data = frame.data
            if len(data) > self._missing:
                raise InvalidArgument(f"a tensor has more bytes than its shape {list(self._shape)} holds")
            self._data += data
            self._missing -= len(data)
            if not self.incomplete:
                tensors.append(torch.frombuffer(self._data, dtype=self._dtype).view(self._shape))
        return tensors

    def _begin(self, frame: node.TensorFrame) -> None:
        if frame.dtype not in _DTYPES:
            raise InvalidArgument(f"a tensor has the unknown dtype {frame.dtype}")
        if len(frame.shape) > _MAX_RANK or not all(0 < extent < _MAX_EXTENT for extent in frame.shape):
            raise InvalidArgument(f"a tensor has the impossible shape {list(frame.shape)[: _MAX_RANK + 1]}")
        self._dtype, self._shape, self._data = _DTYPES[frame.dtype], tuple(frame.shape), bytearray()
        self._missing = math.prod(self._shape) * self._dtype.itemsize
