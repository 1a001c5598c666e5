"""Decides how routing keys are held, and whether pooled K/V sit on the device or stay in their files."""

import contextlib
import logging
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from memory_node.search.gpu.budget import Budget
from msa_core.errors import InvalidArgument, Unsupported, quoted
from msa_core.settings import NodeSettings

log = logging.getLogger(__name__)


@dataclass(eq=False)
class PooledKV:
    """One segment's."""

    host: Tensor
    on_device: Tensor | None = None


class Placement:
    """Pooled K/V are on the device only while they fit its budget beside the keys, which always come first.

    Without a budget, as on a CPU, `auto` is `host`: the page cache does the same job.
    """

    def __init__(self, settings: NodeSettings, device: torch.device, budget: int | None) -> None:
        mode = settings.kv_placement
        if mode not in ("auto", "device", "host"):
            raise InvalidArgument(f"the K/V placement must be auto, device or host, not {quoted(mode)}")
        if settings.key_dtype not in ("auto", "int8", "full"):
            raise InvalidArgument(f"the key dtype must be auto, int8 or full, not {quoted(settings.key_dtype)}")
        if settings.routing_index and device.type != "cpu":
            raise Unsupported("the routing index is for memory nodes on a CPU")
        self.indexed = settings.routing_index
        self.device = device
        self._key_dtype = settings.key_dtype
        self._copies_kv = mode == "device" or (mode == "auto" and budget is not None)
        self._copies = _Copies(warns=mode == "device")
        size = math.inf if budget is None else budget
        self.budget = Budget(size, self._copies.evict, may_round=settings.key_dtype == "auto")

    @property
    def rounds_keys(self) -> bool:
        """A GPU keeps them as stored while they fit, since it scans faster than the host reads candidates' keys."""
        if self._key_dtype == "auto":
            return self.device.type != "cuda" or self.budget.rounded
        return self._key_dtype == "int8"

    @property
    def reads_lazily(self) -> bool:
        """True if nothing is copied out of a segment but the passages that are asked for."""
        return self.rounds_keys and not self._copies_kv

    def place(self, kv: Tensor) -> PooledKV:
        pooled = PooledKV(kv)
        if not self._copies_kv:
            return pooled
        if kv.nbytes <= self.budget.free:
            with contextlib.suppress(torch.OutOfMemoryError):
                pooled.on_device = kv.to(self.device, copy=True)
        if pooled.on_device is None:
            self._copies.report_shortage()
        else:
            self._copies.held.append(pooled)
            self.budget.used += kv.nbytes
        return pooled

    def release(self, pooled: set[PooledKV]) -> None:
        for placed in pooled:
            self.budget.used -= _take_off_device(placed)
        self._copies.held = [placed for placed in self._copies.held if placed not in pooled]


class _Copies:
    """The pooled K/V that are on the device, oldest first."""

    def __init__(self, warns: bool) -> None:
        self.held: list[PooledKV] = []
        self._warns = warns

    def evict(self, size: int) -> int:
        freed = 0
        while freed < size and self.held:
            freed += _take_off_device(self.held.pop())
            self.report_shortage()
        return freed

    def report_shortage(self) -> None:
        if self._warns:
            log.warning("the device has no room for all pooled K/V, so some stay on the host despite --kv-placement")
        self._warns = False


def _take_off_device(pooled: PooledKV) -> int:
    """Returns the bytes that this frees."""
    size = 0 if pooled.on_device is None else pooled.on_device.nbytes
    pooled.on_device = None
    return size
