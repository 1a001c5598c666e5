"""Has all of this node's ranks load a request's KV, and keeps its blocks from others for as long as any may write."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msa_core.engine.engine import Engine
from msa_core.engine.request import NeedsKV, Request
from msa_core.errors import error_for
from msa_core.handoff.importer import Import, Importer, Report, Source
from msa_core.proto import node
from msa_core.transport.receiver import Receiver


@dataclass
class Load:
    # Its result is False if the request no longer wanted that KV, so that nothing was loaded.
    outcome: asyncio.Future[bool]
    # Only for the engine's thread.
    pinned: list[int] = field(default_factory=list)
    # Each rank's, with when it came.
    reports: list[tuple[Report, float]] = field(default_factory=list)

    def summary(self, computed_at: float) -> node.Handoff:
        """`computed_at` is when the prompt's last layer was done, by `time.perf_counter`."""
        by_rank = [_merged([(at - began, at - ended) for began, ended in each.spans]) for each, at in self.reports]
        spans = max(by_rank, key=lambda own: sum(ended - began for began, ended in own))
        return node.Handoff(
            bytes=sum(report.bytes for report, _ in self.reports),
            seconds=sum(ended - began for began, ended in spans),
            overlapped_seconds=sum(max(0.0, min(ended, computed_at) - began) for began, ended in spans),
        )


class Loads:
    def __init__(self, engine: Engine, receiver: Receiver) -> None:
        group = engine.model.group
        self._engine = engine
        self._kv = engine.core.scheduler.kv
        self._ranks = group.size
        self._loop = asyncio.get_running_loop()
        self._importer = Importer(group, engine.core.runner.cache, receiver, self._loop, self._hear)
        self._loads: dict[str, Load] = {}
        group.on_report = self._hear_from_afar

    @contextlib.contextmanager
    def loading(self, request: Request, need: NeedsKV, handoff: str, sources: list[Source]) -> Iterator[Load]:
        """Leaving the block abandons what is left of the load. Its blocks stay pinned until every rank has stopped."""
        load = self._loads[handoff] = Load(self._loop.create_future())
        self._engine.post(partial(self._begin, load, request, need, handoff, sources))
        try:
            yield load
        finally:
            if not load.outcome.cancel() and not load.outcome.cancelled():
                load.outcome.exception()  # So that asyncio doesn't log one that another error came before.
            if handoff in self._loads:
                self._engine.post(partial(self._importer.abandon, handoff))

    def _begin(self, load: Load, request: Request, need: NeedsKV, handoff: str, sources: list[Source]) -> None:
        """On the engine's thread."""
        self._engine.core.carry_out_transfers()  # They may read or write the blocks for their last owner.
        if request.epoch != need.epoch:
            self._loop.call_soon_threadsafe(self._end, handoff, False)
            return
        load.pinned = self._kv.pin(request)
        extent = request.extent(need.held_tokens, request.remote_tokens)
        self._importer.begin(Import(handoff, sources, extent, need.memory_slots))

    def _hear_from_afar(self, fields: list[Any]) -> None:
        self._loop.call_soon_threadsafe(self._hear, Report(*fields))

    def _hear(self, report: Report) -> None:
        load = self._loads[report.handoff]
        load.reports.append((report, time.perf_counter()))
        self._engine.core.counters.handoff_bytes += report.bytes
        if report.code and not load.outcome.done():
            load.outcome.set_exception(error_for(report.code)(report.error))
        if len(load.reports) == self._ranks:
            self._end(report.handoff, True)

    def _end(self, handoff: str, loaded: bool) -> None:
        load = self._loads.pop(handoff)
        self._engine.post(lambda: self._kv.unpin(load.pinned))
        if not load.outcome.done():
            load.outcome.set_result(loaded)


def _merged(spans: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """A rank reads from several sources at once."""
    merged: list[tuple[float, float]] = []
    for began, ended in sorted(spans):
        if merged and began <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(ended, merged[-1][1]))
        else:
            merged.append((began, ended))
    return merged
