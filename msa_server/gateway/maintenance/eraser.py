"""Erases deleted banks: their rows from the catalog, their shards from the memory nodes, and their KV from caches."""

import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import compress

from msa_core.runtime.tasks import all_of
from msa_server.gateway.catalog import erasing
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.maintenance.compactor import Compactor
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.member import Member

# An append that was on its way from another gateway may land after its bank's drop, so nodes hear of a deletion
# again after so long.
_AGAIN_SECONDS = 600
# It covers the gateways' clocks, and a transaction that commits later than the time that it wrote.
_MARGIN_SECONDS = 300


class Eraser:
    def __init__(self, catalog: Database, cluster: Cluster, compactor: Compactor) -> None:
        self._catalog = catalog
        self._cluster = cluster
        self._compactor = compactor
        # For each node: it has heard twice of the deletions before this time, and once of these later ones.
        self._since: defaultdict[Member, float] = defaultdict(float)
        self._told: defaultdict[Member, set[str]] = defaultdict(set)
        self._period_began = time.time()

    def tell_again(self, uuid: str) -> None:
        for told in self._told.values():
            told.discard(uuid)

    async def erase(self, uuids: Iterable[str]) -> None:
        """Of these deleted banks, now. It doesn't wait for any other's rows."""
        for uuid in uuids:
            while not await self._catalog.write(erasing.SCOPE, erasing.erase_some, uuid):
                pass
        await self._tell_nodes()
        await self._catalog.erase_deleted()

    async def step(self) -> bool:
        """Of whatever nobody has finished. True if there may be more to do at once."""
        unerased = await self._catalog.read(erasing.unerased)
        for uuid in unerased:
            if await self._catalog.write(erasing.SCOPE, erasing.erase_some, uuid):
                await self._catalog.try_to_erase_deleted()
        await self._tell_nodes()
        return bool(unerased)

    async def _tell_nodes(self) -> None:
        members = self._cluster.members
        for gone in (self._since.keys() | self._told.keys()) - set(members):
            self._since.pop(gone, None)
            self._told.pop(gone, None)
        healthy = [member for member in members if member.status.healthy]
        ends_period = time.time() - self._period_began > _AGAIN_SECONDS
        if ends_period:
            self._told.clear()
        since = {self._since[member] for member in healthy}
        deleted = {moment: await self._catalog.read(erasing.deleted_since, moment) for moment in since}
        heard = await all_of(self._tell(member, deleted.get(self._since[member], set())) for member in healthy)
        if ends_period:
            for member in compress(healthy, heard):
                self._since[member] = self._period_began - _MARGIN_SECONDS
            self._period_began = time.time()

    async def _tell(self, member: Member, deleted: set[str]) -> bool:
        """False if the node can't hear it now."""
        untold = deleted - self._told[member]
        if untold and not await self._compactor.drop(member, untold):
            return False
        self._told[member] |= untold
        return True
