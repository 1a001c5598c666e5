"""A decode rank's end of handoffs: it pulls its own part straight into its pool, while the engine goes on stepping."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msa_core.distributed.group import Group
from msa_core.errors import InvalidArgument, Unavailable, reported
from msa_core.handoff.extent import Extent, ticket_for
from msa_core.kv.cache import KVCache
from msa_core.kv.parts import KVPart
from msa_core.proto import node
from msa_core.runtime.tasks import all_of
from msa_core.transport.receiver import Pulled, Receiver
from msa_core.transport.rows import Rows
from msa_core.transport.staging import Milestone


class Source(NamedTuple):
    """A prefill rank."""

    address: str
    part: KVPart


class Import(NamedTuple):
    handoff: str
    sources: list[Source]
    extent: Extent
    # The most slots that its memory may take at a layer.
    reserved_slots: int


class Report(NamedTuple):
    """However a rank's import ended, nothing more of it can land."""

    handoff: str
    bytes: int = 0
    # When it was moving them, in seconds before this report, since hosts' clocks differ.
    spans: list[tuple[float, float]] = []  # noqa: RUF012
    # If it failed: a gRPC status's number, and the cause.
    code: int = 0
    error: str = ""


class Importer:
    """Its methods are for the thread that computes, and act on all ranks."""

    def __init__(
        self,
        group: Group,
        cache: KVCache,
        receiver: Receiver,
        loop: asyncio.AbstractEventLoop,
        report: Callable[[Report], object],
    ) -> None:
        """Transfers run on `loop`, where `report` is called once for each."""
        self._group = group
        self._cache = cache
        self._receiver = receiver
        self._loop = loop
        self._report = report
        self._tasks: dict[str, asyncio.Task[list[Pulled]]] = {}

    def begin(self, order: Import) -> None:
        """Its writes come after all that the device has been given, which may be for the blocks' last owner."""
        with self._group.together("import", order):
            self._cache.settle()
            self._loop.call_soon_threadsafe(self._start, order, Milestone(self._cache.device))

    def abandon(self, handoff: str) -> None:
        with self._group.together("abandon", handoff):
            self._loop.call_soon_threadsafe(self._cancel, handoff)

    def _start(self, order: Import, blocks_free: Milestone) -> None:
        task = self._tasks[order.handoff] = asyncio.create_task(self._pull_all(order, blocks_free))
        task.add_done_callback(partial(self._end, order.handoff))

    def _cancel(self, handoff: str) -> None:
        if task := self._tasks.get(handoff):
            task.cancel()

    async def _pull_all(self, order: Import, blocks_free: Milestone) -> list[Pulled]:
        await blocks_free.reached()
        sources = [source for source in order.sources if self._cache.part.shared_layers(source.part)]
        return await all_of(self._pull(order, source) for source in sources)

    async def _pull(self, order: Import, source: Source) -> Pulled:
        layers = self._cache.part.shared_layers(source.part)
        due = iter(layers)

        def locate(piece: node.Piece) -> Rows:
            if piece.layer != next(due, None):
                raise InvalidArgument(f"layer {piece.layer} came out of turn from {source.address}")
            if not 0 <= piece.memory_slots <= order.reserved_slots:
                raise InvalidArgument(
                    f"layer {piece.layer} came with {piece.memory_slots} slots of memory; "
                    f"{order.reserved_slots} are reserved"
                )
            return order.extent.rows(self._cache, source.part, piece.layer, piece.memory_slots)

        await self._receiver.require_wanted(source.address)
        return await self._receiver.pull(
            source.address, ticket_for(order.handoff, self._group.rank), len(layers), locate
        )

    def _end(self, handoff: str, task: "asyncio.Task[list[Pulled]]") -> None:
        del self._tasks[handoff]
        try:
            pulls = task.result()
        except asyncio.CancelledError:
            self._report(Report(handoff, code=Unavailable.code.value[0], error="the KV transfer was abandoned"))
        except Exception as error:
            failure = reported(error, "a KV transfer")
            self._report(Report(handoff, code=failure.code.value[0], error=str(failure)))
        else:
            now = time.perf_counter()
            spans = [(now - began, now - ended) for pulled in pulls for began, ended in pulled.spans]
            self._report(Report(handoff, sum(pulled.bytes for pulled in pulls), spans))
