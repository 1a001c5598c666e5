"""Accounts for each device's memory, and refuses what doesn't fit."""

import functools
import os
import threading
import weakref

import torch

from tests.stand_in.backend import device_index

DEFAULT_LIMIT = int(os.environ.get("STAND_IN_MEMORY_BYTES", 512 << 20))
# CUDA's caching allocator rounds every request up to this.
_GRANULE = 512
# Reentrant, because the garbage collector may free a tensor in the middle of an allocation.
_lock = threading.RLock()
_by_storage = weakref.WeakValueDictionary()


class DeviceMemory:
    def __init__(self, index):
        self.index = index
        self.limit = DEFAULT_LIMIT
        self.allocated = 0
        self.peak = 0
        # The size from which the next allocation fails, however much is free.
        self.fails_from = None

    def require_room(self, size):
        injected = self.fails_from is not None and size >= self.fails_from
        if injected:
            self.fails_from = None
        if injected or self.allocated + size > self.limit:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size} bytes. "
                f"GPU {self.index} has a total capacity of {self.limit} bytes, of which {self.allocated} are in use."
            )


class Allocation:
    """One storage's share of a device, which lasts as long as any tensor that views it."""

    def __init__(self, index):
        self.memory = _memory(index)
        self.size = 0
        # The stream that computed its first contents, and that stream's clock at the time.
        self.made_at = None

    def resize(self, size):
        size += -size % _GRANULE
        with _lock:
            if size > self.size:
                self.memory.require_room(size - self.size)
            self.memory.allocated += size - self.size
            self.memory.peak = max(self.memory.peak, self.memory.allocated)
            self.size = size

    def __del__(self):
        with _lock:
            self.memory.allocated -= self.size


def allocation_of(values, index):
    """The allocation behind a CPU tensor that holds a device's values. The first call for a storage charges for it."""
    storage = values.untyped_storage()
    allocation = _by_storage.get(storage._cdata)
    if allocation is None:
        allocation = Allocation(index)
        allocation.storage = storage  # While it is held, no other storage can have its address.
        allocation.resize(storage.nbytes())
        _by_storage[storage._cdata] = allocation
    return allocation


def poison(values):
    """Fills a CPU tensor with what shows in any result: NaN, or an index that is out of range."""
    if values.dtype == torch.bool:
        return values.fill_(True)
    if values.is_floating_point() or values.is_complex():
        return values.fill_(torch.nan)
    return values.fill_(torch.iinfo(values.dtype).max)


@functools.cache
def _memory(index):
    return DeviceMemory(index)


def memory_of(device=None):
    return _memory(device_index(device))


def set_memory_limit(size, device=None):
    """Changes the device's total memory, in bytes. What is allocated already stays."""
    memory_of(device).limit = size


def inject_out_of_memory(device=None, at_least=1):
    """The next allocation of `at_least` bytes fails, once."""
    memory_of(device).fails_from = at_least
