"""A shard's routing keys on the device, in tiles, and the search for the best passages.

One pass over the tiles gives each query the passages whose scores may be highest. With int8 keys those are
bounds, so the stored keys are read, best first, until no other passage could beat the top-k.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from operator import neg

import numpy
import torch
from torch import Tensor

from memory_node.search.changes import Addition, Removal
from memory_node.search.keys import Keys
from memory_node.search.query import Probe, Query
from memory_node.search.scoring import score_stored
from memory_node.search.tile import NEVER, Candidates, Tile
from msa_core.routing import Hit, best

# A tile is copied to grow or to be purged, and a pass holds a score for each of its chunks and queries.
_TILE_BYTES, _TILE_CHUNKS = 1 << 29, 1 << 19
_QUERIES_PER_PASS = 32
# A tile is copied without its removed passages once they are this share of it.
_DEAD_SHARE = 1 / 16
# Candidates that a pass keeps for each hit. If a query needs more, it takes another pass.
_DEPTH = 8
# Candidates beyond the top-k that are read with them, which usually spares a second reading.
_SPARE = 12
# Of any passage that a query can see.
_LOWEST = torch.finfo(torch.float32).min

# Gives passages' stored keys at a layer, each [chunks, heads, head size].
Reader = Callable[[int, Sequence[int]], list[Tensor]]


class KeyTable:
    def __init__(
        self, device: torch.device, read: Reader, indexed: bool = False, tile_chunks: int = _TILE_CHUNKS
    ) -> None:
        self._device = device
        self._read = read
        self._indexed = indexed
        self._tile_chunks = tile_chunks
        self._tiles: list[Tile] = []
        # True once a score from the tiles may differ from the stored keys'.
        self._rounded = False

    @property
    def nbytes(self) -> int:
        return sum(tile.keys.values.nbytes for tile in self._tiles)

    def add(self, additions: Sequence[Addition], keys: Keys) -> None:
        self._rounded |= keys.values.dtype == torch.int8
        self._tile_chunks, start = min(self._tile_chunks, _TILE_BYTES // max(1, keys.values[:, :1].nbytes)), 0
        for run, chunks in self._runs(additions):
            numbers, versions, sizes = torch.tensor(run, device=self._device).T
            rows = torch.stack([numbers, versions, torch.full_like(numbers, NEVER)])
            part = keys.part(slice(None), slice(start, start := start + chunks))
            self._room_for(part, chunks).append(part, rows, sizes)

    def remove(self, removals: Sequence[Removal]) -> None:
        """Hides passages from their removal's version on. Older versions still see them.

        A passage that has moved away and back has a row for each stay, and a removal ends the one before it.
        """
        while removals:
            first = dict(sorted(removals, reverse=True))
            numbers, versions = torch.tensor(sorted(first.items()), device=self._device).T.contiguous()
            for tile in self._tiles:
                tile.remove(numbers, versions)
            removals = [removal for removal in removals if removal.version != first[removal.number]]

    def purge(self, horizon: int) -> None:
        """Frees the keys of passages that were removed at or before `horizon`, where there are enough of them."""
        for index in reversed(range(len(self._tiles))):
            tile = self._tiles[index]
            kept = tile.rows[2] > horizon
            if not kept.any():
                del self._tiles[index]
            elif int(kept.sum()) <= (1 - _DEAD_SHARE) * tile.passages:
                self._tiles[index] = tile.copy(int(kept[tile.owners].sum()), kept)

    def search(self, layer: int, queries: Sequence[Query]) -> list[list[Hit]]:
        """Each query's top-k. `layer` counts router layers."""
        probes = [Probe(query, self._device) for query in queries]
        found: dict[Probe, list[Hit]] = {}
        depths = {probe: _DEPTH * (probe.query.top_k + _SPARE) for probe in probes}
        while batch := [probe for probe in probes if probe not in found][:_QUERIES_PER_PASS]:
            for probe, candidates in self._pass(layer, {probe: depths[probe] for probe in batch}).items():
                numbers, bounds = candidates.numbers.tolist(), candidates.bounds.tolist()
                hits = self._best(layer, probe.query, numbers, bounds)
                if len(bounds) < depths[probe] or not (hits and bounds[-1] >= hits[-1].score):
                    found[probe] = hits
                depths[probe] *= _DEPTH
        return [found[probe] for probe in probes]

    def _pass(self, layer: int, depths: dict[Probe, int]) -> dict[Probe, Candidates]:
        kept = dict.fromkeys(depths, Candidates(numpy.empty(0, numpy.int64), numpy.empty(0, numpy.float32)))
        for tile in self._tiles:
            for probe, new in tile.search(layer, depths).items():
                kept[probe] = kept[probe].merged(new, depths[probe])
        return kept

    def _best(self, layer: int, query: Query, numbers: list[int], bounds: list[float]) -> list[Hit]:
        probe, hits, start = Probe(query, torch.device("cpu"), torch.float64), list[Hit](), 0
        while True:
            least = hits[-1].score if hits else _LOWEST
            end = bisect_right(bounds, -least, start, min(len(bounds), start + query.top_k + _SPARE), key=neg)
            if end == start:
                return hits
            scores = score_stored(self._read(layer, numbers[start:end]), probe) if self._rounded else bounds[start:end]
            hits, start = best([hits, map(Hit, numbers[start:end], scores)], query.top_k), end

    def _room_for(self, like: Keys, chunks: int) -> Tile:
        """The last tile doubles until it is full, so each key is copied about twice."""
        last = self._tiles[-1] if self._tiles else None
        if last is None or last.chunks + chunks > self._tile_chunks:
            # Host memory costs nothing until it is written.
            whole = last is not None and self._device.type == "cpu"
            self._tiles.append(Tile(like, max(chunks, self._tile_chunks * whole), self._device, self._indexed))
        elif last.chunks + chunks > last.capacity:
            capacity = 2 * (last.chunks + chunks)
            self._tiles[-1] = last.copy(capacity if 2 * capacity < self._tile_chunks else self._tile_chunks)
        return self._tiles[-1]

    def _runs(self, additions: Sequence[Addition]) -> Iterator[tuple[list[Addition], int]]:
        run: list[Addition] = []
        chunks = 0
        for addition in additions:
            if run and chunks + addition.chunks > self._tile_chunks:
                yield run, chunks
                run, chunks = [], 0
            run.append(addition)
            chunks += addition.chunks
        if run:
            yield run, chunks
