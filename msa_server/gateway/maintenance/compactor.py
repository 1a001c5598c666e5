"""Has the nodes erase what was deleted: memory nodes from their segments, and the others from their KV caches."""

import time
from collections import defaultdict
from collections.abc import Iterable

from msa_core.errors import Unavailable
from msa_core.proto import node
from msa_core.runtime.tasks import all_of
from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.member import Member

# Rewriting a large segment for one deleted passage is costly, so such deletions are gathered for this long.
THOROUGH_SECONDS = 600


class Compactor:
    def __init__(self, catalog: Database, cluster: Cluster, nodes: Dispatcher) -> None:
        self._catalog = catalog
        self._cluster = cluster
        self._nodes = nodes
        # By bank: the (visible version, horizon) at which its replicas last had nothing to do.
        self._settled: dict[str, tuple[int, int]] = {}
        self._thorough_at: dict[str, float] = {}
        # The banks that the catalog has purged passages of, since the nodes last did.
        self.purged: set[str] = set()
        # The deleted banks that each node has been told of.
        self._dropped: defaultdict[str, set[str]] = defaultdict(set)
        self._dropped_at = time.monotonic()

    async def tend(self, bank: Bank) -> bool:
        """One step, if the bank has changed or is due a thorough turn. True if there may be more."""
        now, state = time.monotonic(), (bank.visible_version, bank.horizon)
        thorough = bank.uuid not in self._thorough_at or now - self._thorough_at[bank.uuid] > THOROUGH_SECONDS
        if not thorough and self._settled.get(bank.uuid) == state:
            return False
        if not all(reply.done for reply in await self.step(bank, thorough)):
            return True
        self._settled[bank.uuid] = state
        if thorough:
            self._thorough_at[bank.uuid] = now
            if bank.uuid in self.purged:
                await self._empty_caches(bank)
        return False

    async def finish(self, bank: Bank) -> list[node.CompactResponse]:
        """All that there is to do, now."""
        replies = await self.step(bank, thorough=True)
        while not all(reply.done for reply in replies):
            replies = await self.step(bank, thorough=True)
        await self._empty_caches(bank)
        return replies

    async def step(self, bank: Bank, thorough: bool) -> list[node.CompactResponse]:
        request = node.CompactRequest(bank=bank.to_proto(), thorough=thorough)
        members = [member for shard in bank.shards for member in self._cluster.healthy("memory", shard)]
        async with self._cluster.memory_work.waiting():
            return await all_of(self._nodes.memory(member.address).compact(request) for member in members)

    def tell_again(self) -> None:
        """An append that was on its way, perhaps from another gateway, may land after its bank's drop."""
        self._dropped, self._dropped_at = defaultdict(set), time.monotonic()

    async def drop_deleted(self) -> None:
        if time.monotonic() - self._dropped_at > THOROUGH_SECONDS:
            self.tell_again()
        deleted, dropped = set(await self._catalog.read(banks.deleted)), self._dropped
        for member in [member for member in self._cluster.members if member.status.healthy]:
            if (untold := deleted - dropped[member.address]) and await self.drop(member, untold):
                dropped[member.address] |= untold

    async def drop(self, member: Member, uuids: Iterable[str]) -> bool:
        """Whatever the node holds of these banks. False if it can't now."""
        try:
            if member.status.role == "memory":
                async with self._cluster.memory_work.waiting():
                    await self._nodes.memory(member.address).drop(node.DropRequest(uuids=uuids))
            else:
                await self._nodes.forget_banks(member, uuids)
        except Unavailable:
            return False
        return True

    async def _empty_caches(self, bank: Bank) -> None:
        """No cache knows which passages a block was computed from, so all of the bank's blocks go."""
        cluster = self._cluster
        members = [*cluster.healthy("prefill"), *cluster.healthy("decode")]
        if all(await all_of(self.drop(member, [bank.uuid]) for member in members)):
            self.purged.discard(bank.uuid)
