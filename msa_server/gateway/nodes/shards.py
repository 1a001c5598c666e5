"""Tells a prefill node where the shards of a request's bank are."""

from msa_core.errors import Unavailable
from msa_core.proto import node
from msa_server.gateway.catalog import reading
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.nodes.cluster import Cluster


class ShardLocator:
    """Lives for one request."""

    def __init__(self, cluster: Cluster, catalog: Database, bank: Bank, allow_partial: bool) -> None:
        # The shards that the request has gone without so far.
        self.missing: set[int] = set()
        self._cluster = cluster
        self._catalog = catalog
        self._bank = bank
        self._allow_partial = allow_partial

    async def locate(self, memory: node.Memory) -> None:
        """Names each shard's replicas. A partial read leaves out the shards that have none, with their passages."""
        bank = self._bank
        needed = [shard for shard, share in bank.shards.items() if share.needed_at(bank.visible_version)]
        gone = set()
        del memory.shards[:]
        for shard in needed:
            try:
                memory.shards.append(await self._cluster.replicas(shard))
            except Unavailable:
                if not self._allow_partial:
                    raise
                gone.add(shard)
        self.missing |= gone
        if gone:
            await self._drop_given(memory, gone)

    async def locate_again(self, memory: node.Memory) -> None:
        """After a failed attempt, whose cause may be that a shard has gone."""
        if self._allow_partial:
            await self._cluster.probe()
        await self.locate(memory)

    async def _drop_given(self, memory: node.Memory, gone: set[int]) -> None:
        numbers = {hit.number for selection in memory.given for hit in selection.hits}
        if not numbers:
            return
        lost = await self._catalog.read(reading.on_shards, self._bank, numbers, gone)
        for selection in memory.given:
            kept = [hit for hit in selection.hits if hit.number not in lost]
            del selection.hits[:]
            selection.hits.extend(kept)
