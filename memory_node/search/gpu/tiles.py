"""The tiles of a shard's keys that are on a GPU, and what happens when it has no room for them."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from memory_node.search.gpu.budget import Budget
from memory_node.search.gpu.directory import Directory
from memory_node.search.gpu.scan import Scan
from memory_node.search.gpu.tile import ALIGNMENT, PRODUCTS, DeviceTile, chunk_cost
from memory_node.search.keys import Keys
from memory_node.search.passages import Passages, survivors
from memory_node.search.query import Probe, Query
from memory_node.search.tile import TileLimit
from msa_core.errors import Exhausted, describe
from msa_core.kernels import ops
from msa_core.routing import Reductions
from msa_core.settings import ROUTING_BYTES_PER_CHUNK

log = logging.getLogger(__name__)


class DeviceTiles:
    """No call loses a passage for lack of device memory: `overflow` is given those that must go to the host.

    A tile is never copied to grow. Each new one is as large as all before it, up to the limit.
    """

    def __init__(
        self, device: torch.device, limit: TileLimit, budget: Budget, overflow: Callable[[Passages], None]
    ) -> None:
        self._device = device
        self._limit = limit
        self._budget = budget
        self._overflow = overflow
        self._tiles: list[DeviceTile] = []
        # None after a change, until the next scan.
        self._directory: Directory | None = None
        self._uses_triton = ops.has_triton(device)
        # The type of keys for which the kernels were last warmed up.
        self._warm_dtype: torch.dtype | None = None
        self._has_overflowed = False
        budget.holders.add(self)

    @property
    def nbytes(self) -> int:
        return sum(tile.keys.values.nbytes for tile in self._tiles)

    def add(self, passages: Passages) -> None:
        self._directory = None
        while passages:
            if self._budget.rounded or passages.keys.values.dtype not in PRODUCTS:
                passages = _in_int8(passages)
            rest = self._append(passages)
            if rest is not None:
                passages = rest
            elif not self._budget.round_keys():
                self._send_to_host(passages)
                break
        self._warm_up()

    def remove(self, numbers: Tensor, versions: Tensor) -> None:
        for tile in self._tiles:
            if tile.remove(numbers, versions):
                self._directory = None

    def purge(self, horizon: int) -> None:
        for index in reversed(range(len(self._tiles))):
            kept = survivors(self._tiles[index].rows, horizon)
            if kept is not None:
                with contextlib.suppress(torch.OutOfMemoryError):  # The rows stay hidden, for a later purge to free.
                    self._replace(index, [self._tiles[index].purged(kept)] if kept.any() else [])

    def clear(self) -> None:
        while self._tiles:
            self._replace(len(self._tiles) - 1, [])

    def round_keys(self) -> None:
        """Converts the tiles to int8, one at a time."""
        for index in reversed(range(len(self._tiles))):
            if self._tiles[index].values.dtype == torch.int8:
                continue
            try:
                self._replace(index, [self._tiles[index].rounded()])
            except torch.OutOfMemoryError:
                self._spill(index)
        self._warm_up()

    def begin_scan(self, layer: int, probes: Sequence[Probe], depth: int) -> Scan | None:
        """None if no keys are on the device. It moves at most one tile to the host, since a shortage may pass."""
        has_spilled = False
        while self._tiles:
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._launch(layer, probes, depth)
            if self._budget.evict(ROUTING_BYTES_PER_CHUNK * sum(tile.chunks for tile in self._tiles)):
                continue
            if has_spilled:
                raise Exhausted(f"a memory node's device, {self._device}, is out of memory", 1.0)
            self._spill(len(self._tiles) - 1)
            has_spilled = True
        return None

    def _launch(self, layer: int, probes: Sequence[Probe], depth: int) -> Scan:
        directory = self._directory = self._directory or Directory(self._tiles)
        if self._uses_triton:
            try:
                return Scan(directory, layer, probes, depth, uses_triton=True)
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except Exception as error:  # Triton's compiler and its launcher share no base class.
                log.warning("Triton can't run the routing scan, so PyTorch does, more slowly: %s", describe(error))
                self._uses_triton = False
        return Scan(directory, layer, probes, depth, uses_triton=False)

    def _warm_up(self) -> None:
        """Compiles the kernels for these keys, so that no request waits for that."""
        if not self._tiles or self._tiles[0].values.dtype == self._warm_dtype:
            return
        width = self._tiles[0].values.shape[2]
        query = Query(torch.ones(1, 1, 1, width), version=0, top_k=1, reductions=Reductions())
        with contextlib.suppress(torch.OutOfMemoryError):
            self._launch(0, [Probe(query)], 1).wait()
            self._warm_dtype = self._tiles[0].values.dtype

    def _append(self, passages: Passages) -> Passages | None:
        """Puts some of them in one tile, and returns the rest. None if there is no room for the first."""
        while True:
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._append_within_budget(passages)
            if not self._budget.evict(passages.chunks * chunk_cost(passages.keys)):
                return None

    def _append_within_budget(self, passages: Passages) -> Passages | None:
        room = self._tiles[-1].capacity - self._tiles[-1].chunks if self._tiles else 0
        if passages.first_size <= room:
            part, rest = passages.split(room)
            self._tiles[-1].append(part)
            return rest
        capacity = self._next_capacity(passages)
        if capacity < passages.first_size:
            return None
        tile = DeviceTile(passages.keys, capacity, self._device)
        part, rest = passages.split(capacity)
        tile.append(part)
        self._replace(len(self._tiles), [tile])
        return rest

    def _next_capacity(self, passages: Passages) -> int:
        """Of a new tile for them, as far as the budget has room."""
        held = sum(tile.chunks for tile in self._tiles)
        wanted = min(max(held, passages.chunks), self._limit.chunks_of(passages.keys))
        wanted = max(wanted, passages.first_size)
        each = chunk_cost(passages.keys)
        affordable = self._budget.make_room((wanted + -wanted % ALIGNMENT) * each) // each
        return affordable - affordable % ALIGNMENT

    def _replace(self, index: int, new: list[DeviceTile]) -> None:
        """Puts a tile, or none, in the place of one or after the last."""
        old = self._tiles[index : index + 1]
        self._budget.used += sum(tile.cost for tile in new) - sum(tile.cost for tile in old)
        self._tiles[index : index + 1] = new
        self._directory = None

    def _spill(self, index: int) -> None:
        self._send_to_host(self._tiles[index].download())
        self._replace(index, [])

    def _send_to_host(self, passages: Passages) -> None:
        if not self._has_overflowed:
            log.warning(
                "%s has no room for all of a shard's routing keys. The rest stay on the host, where they are scored "
                "exactly but slowly; add a shard, or raise --memory-fraction",
                self._device,
            )
        self._has_overflowed = True
        self._overflow(_in_int8(passages))


def _in_int8(passages: Passages) -> Passages:
    values = passages.keys.values
    return passages if values.dtype == torch.int8 else replace(passages, keys=Keys.rounded(values))
