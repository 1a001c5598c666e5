"""Moves passages between shards, carries reindexing on, and purges what no request can read any more."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator

from sqlalchemy import Connection

from msa_core.errors import NotFound
from msa_core.proto import node
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.banks.drafting import Drafter
from msa_server.gateway.banks.presence import Presence
from msa_server.gateway.catalog import banks, leases, moving, purging, rebuilding, topology
from msa_server.gateway.catalog.banks import Bank, Head, Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.dialects import EVERYTHING
from msa_server.gateway.catalog.topology import ShardRecord, State
from msa_server.gateway.indexing.indexer import Indexer
from msa_server.gateway.indexing.rounds import Rounds
from msa_server.gateway.indexing.trouble import Trouble
from msa_server.gateway.maintenance.compactor import Compactor
from msa_server.gateway.maintenance.eraser import Eraser
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.text.model import ServedModel

# How long after a version is superseded another gateway's lease on it may still turn up. A gateway takes one
# within half a second, unless it is stalled. A caller that waits for the purge gets the shorter margin.
GRACE_SECONDS = 60.0
HURRIED_GRACE_SECONDS = 2.0


class Keeper:
    def __init__(
        self,
        catalog: Database,
        cluster: Cluster,
        directory: BankDirectory,
        presence: Presence,
        model: ServedModel,
        indexer: Indexer,
        compactor: Compactor,
        eraser: Eraser,
    ) -> None:
        self.troubles: defaultdict[str, Trouble] = defaultdict(Trouble)
        self.rounds = Rounds(self._round)
        self._catalog = catalog
        self._cluster = cluster
        self._directory = directory
        self._presence = presence
        self._model = model
        self._indexer = indexer
        self._compactor = compactor
        self._eraser = eraser
        self._hurries = 0

    async def until(self, done: Callable[[], Awaitable[bool]], consequence: str, lineage: str | None = None) -> None:
        """Raises if the work is stuck: on any bank, or on those of `lineage`."""
        began = time.monotonic()
        self.rounds.wake()
        with self._hurrying():
            while not await done():
                await self.rounds.next()
                for uuid, head in (await self._catalog.read(banks.heads)).items():
                    if lineage in (None, head.lineage):
                        for trouble in (self.troubles[uuid], self._indexer.states[uuid].trouble):
                            trouble.raise_if_lasting(began, consequence)

    async def purge(self, bank: Bank) -> list[node.CompactResponse]:
        """Erases what has been deleted from the bank, everywhere, once no request reads it."""
        catalog = self._catalog

        async def purged() -> bool:
            return not await catalog.read(purging.is_due, bank)

        await self.until(purged, "can't compact", bank.lineage)
        await catalog.erase_deleted()
        return await self._compactor.finish(await catalog.read(banks.again, bank))

    async def purge_successor(self, bank: Bank) -> None:
        """As `purge`, for what is being built from the bank, once that has heard of the same deletions."""

        async def has_followed() -> bool:
            successor = await self._catalog.read(rebuilding.successor, bank)
            shown = await self._catalog.read(rebuilding.shown_version, successor) if successor else None
            return not successor or (shown is not None and shown >= bank.visible_version)

        await self.until(has_followed, "can't compact", bank.lineage)
        if successor := await self._catalog.read(rebuilding.successor, bank):
            await self.purge(successor)

    async def purge_all(self) -> None:
        """For a gateway that is about to stop, and may be the last to run for a long time."""
        for uuid in self._compactor.purged | await self._catalog.read(purging.purgeable, 0.0):
            bank = await self._catalog.read(banks.by_uuid, uuid)
            if bank and bank.stage == Stage.SERVING:
                await self.purge(bank)
        while await self._eraser.step():
            pass

    async def see_off(self, bank: Bank) -> None:
        """Discards a bank that has just been retired, unless requests read it. Then a later round does."""
        await asyncio.sleep(HURRIED_GRACE_SECONDS)
        with self._hurrying(), contextlib.suppress(NotFound):
            await self._discard_if_unread(await self._catalog.read(banks.again, bank))

    @contextlib.contextmanager
    def _hurrying(self) -> Iterator[None]:
        self._hurries += 1
        try:
            yield
        finally:
            self._hurries -= 1

    @property
    def _grace(self) -> float:
        return HURRIED_GRACE_SECONDS if self._hurries else GRACE_SECONDS

    def _readers(self, bank: Bank) -> purging.Readers:
        return purging.Readers(self._presence.id, self._presence.oldest().get(bank.uuid), self._grace)

    async def _round(self) -> bool:
        shards, heads, purgeable, resting = await self._catalog.read(_survey, self._grace)
        self.rounds.pace(len(heads))
        self._compactor.keep_only(heads)
        for uuid in self.troubles.keys() - heads.keys():
            del self.troubles[uuid]
        moving_shards = {record.state for record in shards.values()} & {State.JOINING, State.DRAINING}

        busy = False
        all_balanced = True
        for uuid, head in heads.items():
            is_settled = head.stage == Stage.SERVING or (head.stage == Stage.BUILDING and uuid in resting)
            has_work = not is_settled or uuid in purgeable or self._compactor.is_due(uuid, head)
            if not (has_work or moving_shards or self.troubles[uuid].error):
                continue
            balanced = False
            with self.troubles[uuid].noting():
                if bank := await self._catalog.read(banks.by_uuid, uuid):
                    balanced = not moving_shards or await self._rebalance(bank, level=State.JOINING in moving_shards)
                    busy |= await self._tend(bank, is_settled, uuid in purgeable)
            all_balanced &= balanced
        await self._settle(shards, list(heads), all_balanced)
        return await self._eraser.step() or busy

    async def _tend(self, bank: Bank, is_settled: bool, purgeable: bool) -> bool:
        """True if there is more to do at once."""
        catalog = self._catalog
        busy = False
        if bank.stage == Stage.RETIRED:
            await self._discard_if_unread(bank)
            return False
        if bank.stage == Stage.RESTORING:
            if not await catalog.read(leases.encoder, bank, GRACE_SECONDS):
                await catalog.write(bank.name, banks.discard, bank)
            return False
        if not is_settled and self._directory.serves(bank):
            drafter = Drafter(self._model)
            await drafter.draft_ahead(bank, await catalog.read(rebuilding.next_page, bank))
            busy = await catalog.write(bank.name, rebuilding.advance, bank, drafter.split)
            self._indexer.rounds.wake()

        readers = self._readers(bank)
        is_behind = purgeable and bank.horizon < bank.visible_version
        if is_behind and await catalog.read(purging.unread_until, bank, readers) > bank.horizon:
            if await catalog.write(bank.name, purging.purge, bank, readers):
                self._compactor.purged.add(bank.uuid)
                await catalog.try_to_erase_deleted()
            return True
        return await self._compactor.tend(bank) or busy

    async def _discard_if_unread(self, bank: Bank) -> None:
        if await self._catalog.read(purging.unread_until, bank, self._readers(bank)) > bank.version:
            await self._catalog.write(bank.name, banks.discard, bank)
            await self._eraser.erase([bank.uuid])

    async def _rebalance(self, bank: Bank, level: bool) -> bool:
        """True if the bank's passages are where they should be."""
        if bank.stage not in (Stage.SERVING, Stage.BUILDING):
            return True
        if await self._catalog.write(bank.name, moving.rebalance, bank, level):
            return True
        self._indexer.rounds.wake()
        return False

    async def _settle(self, shards: dict[int, ShardRecord], uuids: list[str], balanced: bool) -> None:
        catalog = self._catalog
        for shard, record in shards.items():
            if record.state == State.JOINING and balanced:
                await catalog.write(EVERYTHING, topology.set_state, shard, State.ACTIVE, record.state)
            is_emptied = record.state == State.DRAINING and not record.chunks
            if is_emptied and await catalog.write(EVERYTHING, topology.release, shard):
                await self._retire(shard, uuids)

    async def _retire(self, shard: int, uuids: list[str]) -> None:
        catalog = self._catalog
        await self._indexer.end_steps()  # One that still counted the shard would find it empty, and fill it again.
        if (await catalog.read(topology.read))[shard].state == State.DRAINING:
            for member in self._cluster.healthy("memory", shard):
                await self._compactor.drop(member, uuids)
            await catalog.write(EVERYTHING, topology.set_state, shard, State.DRAINED, State.DRAINING)


def _survey(db: Connection, grace: float) -> tuple[dict[int, ShardRecord], dict[str, Head], set[str], set[str]]:
    return topology.read(db), banks.heads(db), purging.purgeable(db, grace), rebuilding.resting(db)
