"""Memory that other processes read from, or write to."""

import itertools
import mmap
import os
import secrets
import threading
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from msa_core.errors import InvalidArgument
from msa_core.proto import node

# Buffers begin and end at a multiple of it, which no system's page size exceeds.
PAGE_BYTES = 1 << 16
_SLAB_BYTES = 32 << 20
# Idle slabs are kept up to here, since fresh memory costs more to touch than to copy into.
_KEPT_BYTES = 512 << 20


class Slab:
    """On a Linux host it is a file with no path. Only its owner may open it, and it goes with its last process."""

    @torch.inference_mode(False)  # So that any thread may write to it.
    def __init__(self, number: int, size: int, device: torch.device) -> None:
        self.number = number
        self.file: node.SharedFile | None = None
        # A network card knows its address, so it must stay.
        self.registered = False
        self.buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.used = 0
        if device.type != "cpu" or not hasattr(os, "memfd_create"):
            self.bytes = torch.empty(size, dtype=torch.uint8, device=device)
            return
        name = f"msa-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(name)
        weakref.finalize(self, os.close, descriptor)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        self.file = node.SharedFile(pid=os.getpid(), descriptor=descriptor, name=name)
        self.bytes = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


@dataclass(frozen=True, eq=False)
class Buffer:
    """Its bytes are its own for as long as something refers to it."""

    slab: Slab
    offset: int
    size: int

    @property
    def bytes(self) -> Tensor:
        return self.slab.bytes[self.offset : self.offset + self.size]

    @property
    def place(self) -> node.Place:
        return node.Place(slab=self.slab.number, offset=self.offset, size=self.size)


class Slabs:
    """Cuts buffers off a slab until it is full, and begins again once none of them is left. For any thread."""

    def __init__(self, kept_bytes: int = _KEPT_BYTES) -> None:
        self._kept_bytes = kept_bytes
        self._slabs: dict[int, Slab] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def allocate(self, size: int, device: torch.device) -> Buffer:
        with self._lock:
            slab = self._with_room(size, device)
            buffer = Buffer(slab, slab.used, size)
            slab.buffers.add(buffer)
            slab.used += whole_pages(size)
            return buffer

    def find(self, place: node.Place) -> Buffer:
        """What a peer names. The result has no claim on the bytes."""
        slab = self._slabs.get(place.slab)
        if slab is None or place.offset + place.size > len(slab.bytes):
            raise InvalidArgument(f"slab {place.slab} has no {place.size} bytes at {place.offset}")
        return Buffer(slab, place.offset, place.size)

    def trim(self) -> None:
        """Gives back what a burst has taken."""
        with self._lock:
            total = 0
            for slab in list(self._slabs.values()):
                total += len(slab.bytes)
                if total > self._kept_bytes and not slab.buffers and not slab.registered:
                    del self._slabs[slab.number]

    def _with_room(self, size: int, device: torch.device) -> Slab:
        for slab in self._slabs.values():
            if not slab.buffers:
                slab.used = 0
            if slab.bytes.device == device and slab.used + max(size, 1) <= len(slab.bytes):
                return slab
        slab = Slab(next(self._numbers), max(_SLAB_BYTES, 1 << (size - 1).bit_length()), device)
        self._slabs[slab.number] = slab
        return slab


def whole_pages(size: int) -> int:
    return size + -size % PAGE_BYTES
