"""Sends replicas the stretches of a log that they lack: copied where another node has them, and else encoded."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from msa_core.errors import quoted
from msa_core.proto import node
from msa_core.runtime.tasks import all_of, any_of
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.banks.presence import Presence
from msa_server.gateway.catalog import log, reading
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.log import Reach, Stretch
from msa_server.gateway.indexing.replicas import Replica
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.text.model import ServedModel
from msa_server.gateway.text.templates import Passage
from msa_server.gateway.text.terms import terms_of

logger = logging.getLogger(__name__)

# Encoding is sized to take about this long at a time, so that documents become visible steadily on a
# laptop, and segments aren't tiny on a GPU. A repair gets as long between two such stretches.
_STRETCH_SECONDS = 2.0
_MIN_TOKENS, _MAX_TOKENS = 2048, 1 << 18
COPY_CHUNKS = 1024


# Addresses by shard.
Targets: TypeAlias = Mapping[int, list[str]]


class Feeder:
    def __init__(
        self,
        catalog: Database,
        cluster: Cluster,
        nodes: Dispatcher,
        directory: BankDirectory,
        presence: Presence,
        model: ServedModel,
    ) -> None:
        self._catalog = catalog
        self._cluster = cluster
        self._nodes = nodes
        self._directory = directory
        self._presence = presence
        self._model = model
        self._min_chunks = max(1, _MIN_TOKENS // self._model.checkpoint.chunk_tokens)
        self._encode_chunks = self._min_chunks

    async def advance(self, bank: Bank, leaders: list[Replica], sources: list[Replica]) -> bool:
        """Sends the next stretch to the shards furthest behind, as far as the next ones, and then they go together.

        `leaders` are each shard's foremost replicas, and `sources` all that may be copied from.
        False if the work is another gateway's.
        """
        after = min(replica.position for replica in leaders)
        behind = [replica for replica in leaders if replica.position == after]
        stops = [r.position for r in leaders if r.position > after] + [r.gap_end for r in behind if r.gap_end]
        until = min([bank.version, *stops])
        targets = {r.shard: [other.address for other in behind if other.shard == r.shard] for r in behind}

        stretch = await self._read(bank, targets, Reach(after, until, COPY_CHUNKS, moves=True))
        copyable = bool(stretch.chunks) or stretch.through == until
        if copyable and await self._copy(bank, targets, stretch, sources, stretch.sources):
            return True
        reach = Reach(after, until, self._encode_chunks, moves=None if copyable else False)
        return await self._encode(bank, targets, reach) > after

    async def repair(
        self, bank: Bank, laggards: list[Replica], furthest: Mapping[int, int], sources: list[Replica]
    ) -> bool:
        """Brings replicas nearer to their shards' `furthest` positions. False if none came nearer."""
        return any(await any_of(self._repair(bank, each, furthest[each.shard], sources) for each in laggards))

    async def _repair(self, bank: Bank, replica: Replica, leader: int, sources: list[Replica]) -> bool:
        targets, began, after = {replica.shard: [replica.address]}, time.monotonic(), replica.position
        until = min(leader, replica.gap_end or leader)
        while after < until and time.monotonic() - began < _STRETCH_SECONDS:
            stretch = await self._read(bank, targets, Reach(after, until, COPY_CHUNKS))
            if not await self._copy(bank, targets, stretch, sources, [replica.shard]):
                return await self._encode(bank, targets, Reach(after, until, self._encode_chunks)) > replica.position
            after = stretch.through
        return True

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

    async def _encode(self, bank: Bank, targets: Targets, reach: Reach) -> int:
        """Returns the position reached, which is where it began if the work is another gateway's."""
        began = time.monotonic()
        if not self._directory.serves(bank):
            return reach.after
        stretch = await self._read(bank, targets, reach)
        if stretch.through < reach.until and not await self._presence.claim(bank):
            return reach.after
        deliveries = [
            node.Delivery(shard=node.Shard(index=shard, addresses=targets[shard]), stretch=part)
            for shard, part in stretch.by_shard.items()
        ]
        hands = min(len(deliveries), len(await self._cluster.require("prefill")))
        await all_of(self._deliver(bank, deliveries[hand::hands]) for hand in range(hands))
        if stretch.chunks >= self._min_chunks:
            chunks = int(stretch.chunks * _STRETCH_SECONDS / (time.monotonic() - began))
            self._encode_chunks = min(max(chunks, self._min_chunks), _MAX_TOKENS // self._model.checkpoint.chunk_tokens)
        return stretch.through

    async def _deliver(self, bank: Bank, deliveries: list[node.Delivery]) -> None:
        catalog = self._catalog
        numbers = {addition.number for delivery in deliveries for addition in delivery.stretch.additions}
        passages = await catalog.read(reading.numbered, bank, numbers)
        contents = await asyncio.to_thread(lambda: {n: self._content(bank, each) for n, each in passages.items()})
        response = await self._nodes.encode(
            node.EncodeRequest(bank=bank.to_proto(), deliveries=deliveries, passages=contents)
        )
        if response.failed:
            await catalog.write(log.mark_failed, bank, dict(response.failed))
            for number, reason in response.failed.items():
                logger.warning("passage %d of %s can't be encoded: %s", number, quoted(bank.name), reason)

    def _content(self, bank: Bank, passage: Passage) -> node.Content:
        if bank.settings.adapted:
            return node.Content(text=passage.titled, terms=node.Terms(hashes=terms_of(passage.titled)))
        return node.Content(token_ids=self._model.templates.passage(passage.number, passage.titled))
