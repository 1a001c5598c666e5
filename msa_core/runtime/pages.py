"""Host memory in huge pages, which are quicker both to touch for the first time and to stream through."""

import ctypes
import math
import mmap
import sys

import numpy
import torch
from torch import Tensor

_LINE = 64
_SLAB_BYTES = 64 << 20
_MADV_POPULATE_WRITE = 23


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """As `torch.empty`. On the host it takes no memory until it is written."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    raw = torch.from_numpy(numpy.empty(size + _LINE, numpy.uint8))  # numpy asks for huge pages, and torch doesn't.
    start = -raw.data_ptr() % _LINE
    return raw[start : start + size].view(dtype).view(shape)


def populate(array: numpy.ndarray) -> None:
    """Has Linux map its pages now, and not at their first write. Another thread may use the array meanwhile."""
    if sys.platform == "linux":
        before = array.ctypes.data % mmap.PAGESIZE
        start, size = ctypes.c_void_p(array.ctypes.data - before), ctypes.c_size_t(before + array.nbytes)
        ctypes.CDLL(None).madvise(start, size, _MADV_POPULATE_WRITE)


class Arena:
    """Packs tensors that are smaller than a huge page, and that live as long as each other."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = empty((max(size, _SLAB_BYTES),), torch.uint8, self._free.device)
        place, self._free = self._free[:size], self._free[size + -size % _LINE :]
        return place.view(dtype).view(shape)
