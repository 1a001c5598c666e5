"""Moves many small tensors between the host and a GPU as one copy, through pinned memory. Rows must be alike."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor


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
