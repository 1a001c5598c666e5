"""Asks a bank's replicas how far they are, and empties those whose history isn't the catalog's."""

import contextlib
import logging
from typing import NamedTuple

from msa_core.errors import Unavailable, quoted
from msa_core.proto import node
from msa_core.runtime.tasks import all_of, any_of
from msa_server.gateway.catalog import history
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.member import Member

log = logging.getLogger(__name__)


class Replica(NamedTuple):
    shard: int
    address: str
    # Its node's, before it was asked.
    epoch: int
    position: int = 0
    # Where a stretch must end, for the replica to regain the sound segments beyond a damaged one.
    gap_end: int | None = None


class Replicas:
    def __init__(self, catalog: Database, cluster: Cluster, nodes: Dispatcher) -> None:
        self._catalog = catalog
        self._cluster = cluster
        self._nodes = nodes

    async def of(self, bank: Bank) -> list[Replica]:
        """The healthy replicas of the bank's shards, at least one of each."""
        by_shard = await all_of(self._of_shard(bank, shard) for shard in bank.shards)
        return [replica for replicas in by_shard for replica in replicas]

    async def readable(self, bank: Bank) -> list[str]:
        """The addresses of whichever replicas can be read."""
        addresses = []
        async with self._cluster.memory_work.waiting():
            for shard in bank.shards:
                with contextlib.suppress(Unavailable):
                    addresses += [replica.address for replica in await self._of_shard(bank, shard)]
        return addresses

    async def _of_shard(self, bank: Bank, shard: int) -> list[Replica]:
        return await any_of(self._ask(bank, member) for member in await self._cluster.require("memory", shard))

    async def _ask(self, bank: Bank, member: Member) -> Replica:
        empty = Replica(member.status.shard, member.address, member.epoch)
        memory = self._nodes.memory(member.address)
        reply = await memory.position(node.PositionRequest(bank=bank.to_proto()))
        if not reply.position or reply.mark == await self._catalog.read(history.mark_at, bank.uuid, reply.position):
            return empty._replace(position=reply.position, gap_end=reply.gap_end if reply.HasField("gap_end") else None)

        log.warning(
            "shard %d holds another history of %s than the catalog, and is rebuilt", empty.shard, quoted(bank.name)
        )
        # Caches know passages by number. They go first, so that a failure here is met again.
        await self._nodes.evict(node.EvictRequest(banks=[bank.uuid]))
        await memory.drop(node.DropRequest(uuids=[bank.uuid]))
        return empty
