"""Decides how routing keys are held, and whether pooled K/V sit on the device or stay in their files."""

from dataclasses import dataclass

import torch
from torch import Tensor

from msa_core.errors import InvalidArgument, Unsupported, quoted
from msa_core.settings import NodeSettings


@dataclass(eq=False)
class PooledKV:
    """One segment's."""

    host: Tensor
    on_device: Tensor | None = None


class Placement:
    """`auto` keeps pooled K/V on the device while they fit beside the keys, which always come first.

    Without a budget, as on a CPU, `auto` is `host`: the page cache does the same job.
    """

    def __init__(self, settings: NodeSettings, device: torch.device, budget: int | None) -> None:
        mode, on_cpu = settings.kv_placement, device.type == "cpu"
        if mode not in ("auto", "device", "host"):
            raise InvalidArgument(f"the K/V placement must be auto, device or host, not {quoted(mode)}")
        if settings.key_dtype not in ("auto", "int8", "full"):
            raise InvalidArgument(f"the key dtype must be auto, int8 or full, not {quoted(settings.key_dtype)}")
        if settings.routing_index and not on_cpu:
            raise Unsupported("the routing index is for memory nodes on a CPU")
        # A GPU scans faster than the host could read the candidates' stored keys.
        self.rounds_keys = settings.key_dtype == "int8" or (settings.key_dtype == "auto" and on_cpu)
        # Nothing is copied out of a segment but the passages that are asked for.
        self.reads_lazily = self.rounds_keys and (mode == "host" or (mode == "auto" and not budget))
        self.indexed = settings.routing_index
        self.device = device
        self._mode = mode
        self._free = budget or 0
        self._evictable: list[PooledKV] = []

    def make_room_for_keys(self, size: int) -> None:
        self._free -= size
        while self._free < 0 and self._evictable:
            pooled = self._evictable.pop()
            pooled.on_device = None
            self._free += pooled.host.nbytes

    def place(self, kv: Tensor) -> PooledKV:
        if self._mode == "host" or (self._mode == "auto" and kv.nbytes > self._free):
            return PooledKV(kv)
        pooled = PooledKV(kv, kv.to(self.device, copy=True))
        if self._mode == "auto":
            self._free -= kv.nbytes
            self._evictable.append(pooled)
        return pooled

    def release(self, key_bytes: int, pooled: set[PooledKV]) -> None:
        self._free += key_bytes + sum(placed.host.nbytes for placed in self._evictable if placed in pooled)
        self._evictable = [placed for placed in self._evictable if placed not in pooled]
