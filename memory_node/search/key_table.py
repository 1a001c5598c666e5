"""A shard's routing keys, in tiles on a GPU or on the host, and the search for the best passages.

One pass over the tiles gives each query the passages whose scores may be highest. Where those are only bounds,
the stored keys are read, best first, until no other passage could beat the top-k.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from operator import neg

import torch
from torch import Tensor

from memory_node.search.candidates import Findings
from memory_node.search.changes import Addition, Removal
from memory_node.search.gpu.budget import Budget
from memory_node.search.gpu.tiles import DeviceTiles
from memory_node.search.host_tiles import HostTiles
from memory_node.search.keys import Keys
from memory_node.search.passages import Passages
from memory_node.search.query import Probe, Query
from memory_node.search.scoring import score_stored
from memory_node.search.tile import TILE_CHUNKS, TileLimit
from msa_core.routing import Hit, best

_QUERIES_PER_PASS = 32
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
        self,
        device: torch.device,
        read: Reader,
        indexed: bool = False,
        tile_chunks: int = TILE_CHUNKS,
        budget: Budget | None = None,
    ) -> None:
        """On a GPU, the keys that `budget` has no room for stay on the host."""
        limit = TileLimit(tile_chunks, indexed)
        self._read = read
        self._host = HostTiles(limit)
        self._gpu = DeviceTiles(device, limit, budget or Budget(), self._host.add) if device.type == "cuda" else None
        # True once a score from the tiles may differ from the stored keys'.
        self._bounded = self._gpu is not None

    @property
    def nbytes(self) -> int:
        return self._host.nbytes + self.device_bytes

    @property
    def device_bytes(self) -> int:
        """Of the keys that are on a GPU."""
        return self._gpu.nbytes if self._gpu else 0

    def add(self, additions: Sequence[Addition], keys: Keys) -> None:
        self._bounded |= keys.values.dtype == torch.int8
        (self._gpu or self._host).add(Passages.of(additions, keys))

    def remove(self, removals: Sequence[Removal]) -> None:
        """Hides passages from their removal's version on. Older versions still see them.

        A passage that has moved away and back has a row for each stay, and a removal ends the one before it.
        """
        while removals:
            first = dict(sorted(removals, reverse=True))
            numbers, versions = torch.tensor(sorted(first.items())).T.contiguous()
            self._host.remove(numbers, versions)
            if self._gpu:
                self._gpu.remove(numbers, versions)
            removals = [removal for removal in removals if removal.version != first[removal.number]]

    def purge(self, horizon: int) -> None:
        """Frees the keys of passages that were removed at or before `horizon`, where there are enough of them."""
        self._host.purge(horizon)
        if self._gpu:
            self._gpu.purge(horizon)

    def release(self) -> None:
        """Gives its memory on a GPU back to the budget. It can't be searched afterwards."""
        if self._gpu:
            self._gpu.clear()

    def search(self, layer: int, queries: Sequence[Query]) -> list[list[Hit]]:
        """Each query's top-k. `layer` counts router layers."""
        probes = [Probe(query) for query in queries]
        found: dict[Probe, list[Hit]] = {}
        depths = {probe: _DEPTH * (probe.query.top_k + _SPARE) for probe in probes}
        while batch := [probe for probe in probes if probe not in found][:_QUERIES_PER_PASS]:
            for probe, findings in self._pass(layer, {probe: depths[probe] for probe in batch}).items():
                hits = self._best(layer, probe.query, findings)
                if findings.cutoff < _score_to_match(hits, probe.query):
                    found[probe] = hits
                depths[probe] *= _DEPTH
        return [found[probe] for probe in probes]

    def _pass(self, layer: int, depths: dict[Probe, int]) -> dict[Probe, Findings]:
        """The host scans its tiles while the GPU scans its own."""
        scan = self._gpu.begin_scan(layer, list(depths), max(depths.values())) if self._gpu else None
        on_host = self._host.scan(layer, depths)
        on_gpu = scan.wait() if scan else dict.fromkeys(depths, Findings([]))
        return {probe: on_gpu[probe].merged(on_host[probe], depth) for probe, depth in depths.items()}

    def _best(self, layer: int, query: Query, findings: Findings) -> list[Hit]:
        numbers = findings.candidates.numbers.tolist()
        bounds = findings.candidates.bounds.tolist()
        hits = findings.hits
        if not numbers:
            return hits
        probe = Probe(query, torch.float64)
        start = 0
        while True:
            most = min(len(bounds), _DEPTH * start + query.top_k + _SPARE)
            end = bisect_right(bounds, -_score_to_match(hits, query), start, most, key=neg)
            if end == start:
                return hits
            scores = score_stored(self._read(layer, numbers[start:end]), probe) if self._bounded else bounds[start:end]
            hits = best([hits, map(Hit, numbers[start:end], scores)], query.top_k)
            start = end


def _score_to_match(hits: Sequence[Hit], query: Query) -> float:
    """A passage that scores less can't enter the top-k."""
    return hits[-1].score if len(hits) == query.top_k else _LOWEST
