"""Encodes a bank's backlog on all prefill nodes at once, a stretch of the log to each, and delivers it in order."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Mapping
from typing import TypeAlias

from msa_core.errors import quoted
from msa_core.proto import node
from msa_core.rpc.services import Stream
from msa_core.runtime.tasks import cancel
from msa_server.gateway.banks.presence import Presence
from msa_server.gateway.catalog import log, reading
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.log import Reach, Stretch
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.text.model import ServedModel
from msa_server.gateway.text.templates import Passage
from msa_server.gateway.text.terms import terms_of

logger = logging.getLogger(__name__)

# A stretch is sized to take a node about this long, so that documents become visible steadily on a laptop, and
# segments aren't tiny on a GPU.
STRETCH_SECONDS = 2.0
_MIN_TOKENS = 2048
_MAX_TOKENS = 1 << 18
# A node has its next stretch in hand when it ends one.
_STRETCHES_PER_NODE = 2

# Addresses by shard.
Targets: TypeAlias = Mapping[int, list[str]]


class Pipeline:
    def __init__(
        self, catalog: Database, cluster: Cluster, nodes: Dispatcher, presence: Presence, model: ServedModel
    ) -> None:
        self._catalog = catalog
        self._cluster = cluster
        self._nodes = nodes
        self._presence = presence
        self._model = model
        self._min_chunks = max(1, _MIN_TOKENS // model.checkpoint.chunk_tokens)
        self._max_chunks = _MAX_TOKENS // model.checkpoint.chunk_tokens
        self.stretch_chunks = self._min_chunks

    async def encode(self, bank: Bank, targets: Targets, reach: Reach, goes_on: Callable[[], bool]) -> Stream[int]:
        """Yields the end of each stretch once it is delivered, and nothing if the work is another gateway's.

        Each node gets a stretch, and more while `goes_on`. Only the first stretch may hold moves.
        """
        nodes = len(await self._cluster.require("prefill"))
        under_way: deque[asyncio.Task[int]] = deque()
        begun = 0
        try:
            while (begun < nodes or goes_on()) and (stretch := await self._next_stretch(bank, targets, reach)):
                earlier = under_way[-1] if under_way else None
                under_way.append(asyncio.create_task(self._deliver(bank, targets, stretch, earlier)))
                begun += 1
                reach = reach._replace(after=stretch.through, moves=False)
                if len(under_way) == _STRETCHES_PER_NODE * nodes:
                    yield await under_way.popleft()
            while under_way:
                yield await under_way.popleft()
        finally:
            await cancel(*under_way)

    async def _next_stretch(self, bank: Bank, targets: Targets, reach: Reach) -> Stretch | None:
        if reach.after >= reach.until:
            return None
        stretch = await self._catalog.read(log.stretch, bank, list(targets), reach._replace(chunks=self.stretch_chunks))
        is_ours = stretch.through == reach.until or await self._presence.claim(bank)
        return stretch if is_ours and stretch.through > reach.after else None

    async def _deliver(self, bank: Bank, targets: Targets, stretch: Stretch, earlier: asyncio.Task[int] | None) -> int:
        numbers = {addition.number for part in stretch.by_shard.values() for addition in part.additions}
        passages = await self._catalog.read(reading.numbered, bank, numbers)
        contents = await self._model.text_work.run(lambda: {n: self._content(bank, own) for n, own in passages.items()})
        request = node.EncodeRequest(bank=bank.to_proto(), passages=contents)
        for shard, part in stretch.by_shard.items():
            request.deliveries.add(shard=node.Shard(index=shard, addresses=targets[shard]), stretch=part)

        response = await self._nodes.encode(request, earlier)
        if stretch.chunks >= self._min_chunks:
            chunks = int(stretch.chunks * STRETCH_SECONDS / response.seconds)
            self.stretch_chunks = min(max(chunks, self._min_chunks), self._max_chunks)
        if response.failed:
            await self._catalog.write(bank.name, log.mark_failed, bank, dict(response.failed))
            for number, reason in response.failed.items():
                logger.warning("passage %d of %s can't be encoded: %s", number, quoted(bank.name), reason)
        return stretch.through

    def _content(self, bank: Bank, passage: Passage) -> node.Content:
        if bank.settings.adapted:
            return node.Content(text=passage.titled, terms=node.Terms(hashes=terms_of(passage.titled)))
        return node.Content(token_ids=self._model.templates.passage(passage.number, passage.titled))
