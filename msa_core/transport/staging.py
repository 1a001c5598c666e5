"""Moves tensors between the host and a GPU through pinned memory, so that the host seldom waits."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_DTYPES = {numpy.dtype(numpy.int32): torch.int32, numpy.dtype(numpy.float32): torch.float32}


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The host doesn't wait for the copy."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)


class SideUpload:
    """Copies to a GPU that have begun, and that run beside its other work."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._device = device
        with torch.cuda.stream(_side_stream(device)):
            self._tensors = [upload(tensor, device) for tensor in tensors]
        self._done = torch.cuda.Event()
        self._done.record(_side_stream(device))

    def join(self) -> list[Tensor]:
        """The device's later work waits for them. The host doesn't."""
        compute = torch.cuda.current_stream(self._device)
        compute.wait_event(self._done)
        for tensor in self._tensors:
            tensor.record_stream(compute)
        return self._tensors


class Staged:
    """An array that has its `tensor` on the device once its `Uploads` are sent."""

    tensor: Tensor

    def __init__(self, array: numpy.ndarray) -> None:
        self.array = array


class Uploads:
    """Gathers small arrays from several parties, for one copy."""

    def __init__(self) -> None:
        self._staged: list[Staged] = []

    def integers(self, values: ArrayLike) -> Staged:
        self._staged.append(Staged(numpy.asarray(values, numpy.int32)))
        return self._staged[-1]

    def floats(self, values: ArrayLike) -> Staged:
        self._staged.append(Staged(numpy.asarray(values, numpy.float32)))
        return self._staged[-1]

    def send(self, device: torch.device) -> None:
        if any(staged.array.size for staged in self._staged):
            tensors = upload_arrays([staged.array for staged in self._staged], device)
            for staged, tensor in zip(self._staged, tensors, strict=True):
                staged.tensor = tensor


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


class Milestone:
    """The work that a device has been given so far. On a CPU that is done already."""

    def __init__(self, device: torch.device) -> None:
        self._event: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(blocking=True)
            self._event.record(torch.cuda.current_stream(device))

    @property
    def is_reached(self) -> bool:
        return not self._event or self._event.query()

    async def reached(self) -> None:
        if self._event and not self.is_reached:
            await asyncio.to_thread(self._event.synchronize)


@contextlib.contextmanager
def beside_compute(device: torch.device) -> Iterator[None]:
    """For a thread that only moves KV. The block's work waits for no step, and is done when the block ends."""
    stream = _transfer_stream(device)
    with torch.inference_mode(), torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()


def _starts(arrays: Sequence[numpy.ndarray]) -> list[int]:
    """Triton compiles a kernel again for a pointer that isn't a multiple of 16 bytes."""
    return list(accumulate((array.size + -array.size % 4 for array in arrays), initial=0))


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _transfer_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
