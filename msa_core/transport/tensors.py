"""torch tensors in and out of frames."""

from collections.abc import AsyncIterator, Iterable

import numpy
import torch
from torch import Tensor

from msa_core.transport.frames import Parcel, RawTensor, open_parcel, parcel


def raw_of(tensor: Tensor) -> RawTensor:
    """A tensor on the host is copied without torch's compute threads, so any thread may call this."""
    host = (
        tensor.cpu()
        if tensor.dim() and tensor.stride(-1) == 1
        else tensor.cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    )
    data = numpy.ascontiguousarray(host.view(torch.uint8).numpy()).reshape(-1)
    return RawTensor(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data.data)


def tensor_of(raw: RawTensor) -> Tensor:
    return torch.frombuffer(raw.data, dtype=getattr(torch, raw.dtype)).view(raw.shape)


def pack(head: Parcel, tensors: Iterable[Tensor]) -> list[Parcel]:
    return list(parcel(head, map(raw_of, tensors)))


async def unpack(messages: AsyncIterator[Parcel]) -> tuple[Parcel, list[Tensor]]:
    head, tensors = await open_parcel(messages)
    return head, list(map(tensor_of, tensors))
