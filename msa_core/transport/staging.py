"""Moves many small tensors between the host and a GPU as one copy, through pinned memory. Rows must be alike."""

import functools
from collections.abc import Sequence
from itertools import accumulate

import numpy
import torch
from torch import Tensor

_DTYPES = {numpy.dtype(numpy.int32): torch.int32, numpy.dtype(numpy.float32): torch.float32}


def upload(parts: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """Returns at once. The copy runs beside the work that the device already has, and later work waits for it."""
    if device.type != "cuda" or not parts:
        return [part.to(device) for part in parts]
    staged = torch.cat(list(parts), out=_pinned(parts))
    with torch.cuda.stream(_side_stream(device)):
        moved = staged.to(device, non_blocking=True)
    compute = torch.cuda.current_stream(device)
    compute.wait_stream(_side_stream(device))
    moved.record_stream(compute)
    return list(moved.split(list(map(len, parts))))


def download(parts: Sequence[Tensor]) -> list[Tensor]:
    """Those that aren't on a GPU stay as they are."""
    if not (remote := [part for part in parts if part.is_cuda]):
        return list(parts)
    staged = iter(_pinned(remote).copy_(torch.cat(remote)).split(list(map(len, remote))))
    return [next(staged) if part.is_cuda else part for part in parts]


def _pinned(parts: Sequence[Tensor]) -> Tensor:
    return torch.empty((sum(map(len, parts)), *parts[0].shape[1:]), dtype=parts[0].dtype, pin_memory=True)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload_arrays(arrays: Sequence[numpy.ndarray], device: torch.device) -> list[Tensor]:
    """Arrays of int32 and float32, of any shapes, in one copy that the host doesn't wait for."""
    if device.type == "cpu":
        return [torch.from_numpy(numpy.ascontiguousarray(array)) for array in arrays]
    buffer = stage_arrays(arrays).to(device, non_blocking=True)
    return unstage_arrays(buffer, arrays)


def stage_arrays(arrays: Sequence[numpy.ndarray]) -> Tensor:
    """The arrays' words end to end, in pinned memory."""
    starts = _starts(arrays)
    staged = torch.empty(starts[-1], dtype=torch.int32, pin_memory=True)
    words = staged.numpy()
    for array, start in zip(arrays, starts, strict=False):
        words[start : start + array.size] = array.reshape(-1).view(numpy.int32)
    return staged


def unstage_arrays(buffer: Tensor, like: Sequence[numpy.ndarray]) -> list[Tensor]:
    """Views of a buffer that `stage_arrays` laid out."""
    return [
        buffer[start : start + array.size].view(_DTYPES[array.dtype]).view(array.shape)
        for array, start in zip(like, _starts(like), strict=False)
    ]


class Download:
    """Copies to the host that have begun. They follow the work that the device already has, and cost one wait."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._done: torch.cuda.Event | None = None
        if device := next((tensor.device for tensor in tensors if tensor.is_cuda), None):
            self._done = torch.cuda.Event(blocking=True)
            self._done.record(torch.cuda.current_stream(device))

    def wait(self) -> list[Tensor]:
        if self._done:
            self._done.synchronize()
        return self._tensors


def _starts(arrays: Sequence[numpy.ndarray]) -> list[int]:
    """Triton compiles a kernel again for a pointer that isn't a multiple of 16 bytes."""
    return list(accumulate((array.size + -array.size % 4 for array in arrays), initial=0))
