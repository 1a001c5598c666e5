"""Sends replicas the stretches of a log that they lack: copied where another node has them, and else encoded."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing

from msa_core.proto import node
from msa_core.rpc.services import Stream
from msa_core.runtime.tasks import all_of, any_of
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.catalog import log
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.log import Reach, Stretch
from msa_server.gateway.indexing.pipeline import STRETCH_SECONDS, Pipeline, Targets
from msa_server.gateway.indexing.replicas import Replica
from msa_server.gateway.nodes.dispatch import Dispatcher

COPY_CHUNKS = 1024


class Feeder:
    def __init__(self, catalog: Database, nodes: Dispatcher, directory: BankDirectory, pipeline: Pipeline) -> None:
        self._catalog = catalog
        self._nodes = nodes
        self._directory = directory
        self._pipeline = pipeline

    async def advance(
        self, bank: Bank, leaders: list[Replica], sources: list[Replica], goes_on: Callable[[], bool]
    ) -> Stream[int]:
        """Feeds the shards furthest behind, as far as the next ones, and then they go together.

        `leaders` are each shard's foremost replicas, and `sources` all that may be copied from. It yields each
        position that they are sent up to, and nothing if the work is another gateway's.
        """
        after = min(replica.position for replica in leaders)
        behind = [replica for replica in leaders if replica.position == after]
        stops = [r.position for r in leaders if r.position > after] + [r.gap_end for r in behind if r.gap_end]
        until = min([bank.version, *stops])
        targets = {r.shard: [other.address for other in behind if other.shard == r.shard] for r in behind}

        reach = Reach(after, until, COPY_CHUNKS)
        stretch = await self._read(bank, targets, reach._replace(moves=True))
        copyable = bool(stretch.chunks) or stretch.through == until
        if copyable and await self._copy(bank, targets, stretch, sources, stretch.sources):
            yield stretch.through
        elif self._directory.serves(bank):
            reach = reach if copyable else reach._replace(moves=False)
            async with aclosing(self._pipeline.encode(bank, targets, reach, goes_on)) as positions:
                async for position in positions:
                    yield position

    async def repair(
        self, bank: Bank, laggards: list[Replica], furthest: Mapping[int, int], sources: list[Replica]
    ) -> bool:
        """Brings replicas nearer to their shards' `furthest` positions. False if none came nearer."""
        return any(await any_of(self._repair(bank, each, furthest[each.shard], sources) for each in laggards))

    async def _repair(self, bank: Bank, replica: Replica, leader: int, sources: list[Replica]) -> bool:
        """For as long as a stretch takes to encode, so that neither starves the other."""
        targets = {replica.shard: [replica.address]}
        reach = Reach(replica.position, min(leader, replica.gap_end or leader), COPY_CHUNKS)
        began = time.monotonic()
        while reach.after < reach.until and time.monotonic() - began < STRETCH_SECONDS:
            stretch = await self._read(bank, targets, reach)
            if not await self._copy(bank, targets, stretch, sources, [replica.shard]):
                return await self._encode_once(bank, targets, reach) or reach.after > replica.position
            reach = reach._replace(after=stretch.through)
        return True

    async def _encode_once(self, bank: Bank, targets: Targets, reach: Reach) -> bool:
        if not self._directory.serves(bank):
            return False
        return bool([position async for position in self._pipeline.encode(bank, targets, reach, lambda: False)])

    async def _read(self, bank: Bank, targets: Targets, reach: Reach) -> Stretch:
        return await self._catalog.read(log.stretch, bank, list(targets), reach)

    async def _copy(
        self, bank: Bank, targets: Targets, stretch: Stretch, sources: list[Replica], likely: Iterable[int]
    ) -> bool:
        """False if some passage is on no node. The `likely` shards are asked first."""
        first = set(likely)
        ordered = sorted(sources, key=lambda source: source.shard not in first)

        async def copy(shard: int, address: str) -> bool:
            others = [source.address for source in ordered if source.address != address]
            request = node.CopyRequest(bank=bank.to_proto(), stretch=stretch.by_shard[shard], sources=others)
            return not (await self._nodes.memory(address).copy(request)).incomplete

        async def to_shard(shard: int) -> bool:
            return any(await any_of(copy(shard, address) for address in targets[shard]))

        return all(await all_of(map(to_shard, targets)))
