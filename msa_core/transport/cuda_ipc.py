"""The `shared` transport between GPUs: the receiver maps the sender's slab, and copies from it on the device.

It calls the driver itself, because torch's sharing of tensors leaves files in /dev/shm when a process is killed.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from msa_core.proto import node
from msa_core.transport.interface import Landing, Unreadable
from msa_core.transport.rows import land
from msa_core.transport.staging import beside_compute

_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class CudaIpc:
    async def read(self, address: str, landings: Sequence[Landing]) -> None:
        device = landings[0].rows.memory.device

        def copy() -> None:
            for handle, same_slab in groupby(landings, lambda landing: landing.piece.allocation.handle):
                with _opened(handle, device) as base:
                    for piece, rows in same_slab:
                        start = base + piece.allocation.offset + piece.place.offset
                        rows.write(_brought_over(start, piece.place.size, device))

        await land(copy, [landing.rows for landing in landings])


def allocation_of(slab: Tensor) -> node.CudaAllocation:
    """torch cuts tensors out of larger allocations, and only a whole one can be shared."""
    base = ctypes.c_uint64()
    handle = _Handle()
    with _context(slab.device):
        _call("cuMemGetAddressRange_v2", ctypes.byref(base), None, ctypes.c_uint64(slab.data_ptr()))
        _call("cuIpcGetMemHandle", ctypes.byref(handle), base)
    return node.CudaAllocation(handle=bytes(handle), offset=slab.data_ptr() - base.value)


def _brought_over(address: int, size: int, device: torch.device) -> Tensor:
    """One copy between the cards, and then one within this one, is quicker than a copy for each run of rows."""
    with beside_compute(device):
        own = torch.empty(size, dtype=torch.uint8, device=device)
        stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
        _call("cuMemcpyAsync", ctypes.c_uint64(own.data_ptr()), ctypes.c_uint64(address), ctypes.c_size_t(size), stream)
    return own


@contextlib.contextmanager
def _opened(handle: bytes, device: torch.device) -> Iterator[int]:
    base = ctypes.c_uint64()
    with _context(device):
        _call("cuIpcOpenMemHandle_v2", ctypes.byref(base), _Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
        try:
            yield base.value
        finally:
            _call("cuIpcCloseMemHandle", base)


@contextlib.contextmanager
def _context(device: torch.device) -> Iterator[None]:
    """Gives this thread the context that torch uses on the device."""
    card = ctypes.c_int()
    context = ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(card), device.index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), card)
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", card)


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise Unreadable(f"{name} failed with CUDA error {status}")


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Unreadable(str(error)) from None
