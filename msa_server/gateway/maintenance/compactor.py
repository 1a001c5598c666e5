"""Has the nodes erase what was deleted: memory nodes from their segments, and the others from their KV caches."""

import random
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from msa_core.errors import Unavailable
from msa_core.proto import node
from msa_core.runtime.tasks import all_of
from msa_server.gateway.catalog.banks import Bank, Head
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.member import Member

# Rewriting a large segment for one deleted passage is costly, so such deletions are gathered for this long.
THOROUGH_SECONDS = 600


@dataclass
class _Tended:
    # The (visible version, horizon) at which its replicas last had nothing to do.
    settled: tuple[int, int]
    thorough_due: float


class Compactor:
    def __init__(self, cluster: Cluster, nodes: Dispatcher) -> None:
        self._cluster = cluster
        self._nodes = nodes
        self._tended: dict[str, _Tended] = {}
        # The banks that the catalog has purged passages of, since the nodes last did.
        self.purged: set[str] = set()

    def keep_only(self, uuids: Collection[str]) -> None:
        """Forgets the other banks."""
        self._tended = {uuid: tended for uuid, tended in self._tended.items() if uuid in uuids}
        self.purged = {uuid for uuid in self.purged if uuid in uuids}

    def is_due(self, uuid: str, bank: Bank | Head) -> bool:
        """True if the bank has changed, or is due a thorough turn."""
        return self._is_due_thorough(uuid) or self._tended[uuid].settled != (bank.visible_version, bank.horizon)

    async def tend(self, bank: Bank) -> bool:
        """One step, if one is due. True if there may be more."""
        if not self.is_due(bank.uuid, bank):
            return False
        thorough = self._is_due_thorough(bank.uuid)
        if not all(reply.done for reply in await self.step(bank, thorough)):
            return True
        # Spread at random, so that many banks don't fall due together.
        due = time.monotonic() + THOROUGH_SECONDS * random.uniform(0.5, 1)
        settled = (bank.visible_version, bank.horizon)
        self._tended[bank.uuid] = _Tended(settled, due if thorough else self._tended[bank.uuid].thorough_due)
        if thorough and bank.uuid in self.purged:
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

    def _is_due_thorough(self, uuid: str) -> bool:
        return uuid not in self._tended or self._tended[uuid].thorough_due < time.monotonic()

    async def _empty_caches(self, bank: Bank) -> None:
        """No cache knows which passages a block was computed from, so all of the bank's blocks go."""
        cluster = self._cluster
        members = [*cluster.healthy("prefill"), *cluster.healthy("decode")]
        if all(await all_of(self.drop(member, [bank.uuid]) for member in members)):
            self.purged.discard(bank.uuid)
