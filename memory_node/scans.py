"""Lets the calls that wait for the worker at the same time share one pass over the keys."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from memory_node.search.query import Query
from memory_node.storage.shard import Shard
from msa_core.errors import MsaError
from msa_core.proto import api
from msa_core.routing import Hit


@dataclass(eq=False)
class _Call:
    shard: Shard
    layer: int
    queries: Sequence[Query]
    rankings: list[list[Hit]] | None = None


class Scans:
    def __init__(self, stats: api.MemoryStats) -> None:
        self._stats = stats
        # Only the event loop changes it. The worker reads a copy.
        self._calls: list[_Call] = []

    @contextlib.contextmanager
    def waiting(
        self, shard: Shard, layer: int, queries: Sequence[Query]
    ) -> Iterator[Callable[[Shard], list[list[Hit]]]]:
        """Yields the worker's job. Whichever job runs first answers the others too."""
        self._calls.append(call := _Call(shard, layer, queries))
        try:
            yield lambda _: self._scan(call) if call.rankings is None else call.rankings
        finally:
            self._calls.remove(call)

    def _scan(self, first: _Call) -> list[list[Hit]]:
        began, shard, layer, calls = time.perf_counter(), first.shard, first.layer, [first]
        shard.require_answerable(first.queries)
        for call in self._calls.copy():
            if call is not first and call.rankings is None and (call.shard, call.layer) == (shard, layer):
                with contextlib.suppress(MsaError):  # Its own job will say why.
                    shard.require_answerable(call.queries)
                    calls.append(call)
        rankings = iter(shard.score(layer, [query for call in calls for query in call.queries]))
        for call in calls:
            call.rankings = [next(rankings) for _ in call.queries]
            self._stats.queries += len(call.queries)
        self._stats.scans += 1
        self._stats.scan_seconds += time.perf_counter() - began
        return first.rankings or []
