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
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.topology import ShardRecord, State
from msa_server.gateway.indexing.indexer import Indexer
from msa_server.gateway.indexing.rounds import Rounds
from msa_server.gateway.indexing.trouble import Trouble
from msa_server.gateway.maintenance.compactor import Compactor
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
        self._hurries = 0
        indexer.on_vanished = self._compactor.tell_again

    async def until(self, done: Callable[[], Awaitable[bool]], consequence: str, lineage: str | None = None) -> None:
        """Raises if the work is stuck: on any bank, or on those of `lineage`."""
        began = time.monotonic()
        self.rounds.wake()
        with self._hurrying():
            while not await done():
                await self.rounds.next()
                for bank in await self._catalog.read(banks.every):
                    if lineage in (None, bank.lineage):
                        for trouble in (self.troubles[bank.uuid], self._indexer.states[bank.uuid].trouble):
                            trouble.raise_if_lasting(began, consequence)

    async def purge(self, bank: Bank) -> list[node.CompactResponse]:
        """Erases what has been deleted from the bank, everywhere, once no request reads it."""
        catalog = self._catalog

        async def purged() -> bool:
            return (await catalog.read(banks.again, bank)).horizon >= bank.visible_version

        await self.until(purged, "can't compact", bank.lineage)
        await catalog.erase_deleted()
        return await self._compactor.finish(await catalog.read(banks.again, bank))

    async def purge_all(self) -> None:
        """For a gateway that is about to stop, and may be the last to run for a long time."""
        catalog = self._catalog
        for bank in await catalog.read(banks.every):
            if bank.stage == Stage.SERVING and (
                bank.uuid in self._compactor.purged or await catalog.read(purging.is_due, bank)
            ):
                await self.purge(bank)

    async def see_off(self, bank: Bank) -> None:
        """Discards a bank that has just been retired, unless requests read it. Then a later round does."""
        await asyncio.sleep(HURRIED_GRACE_SECONDS)
        with self._hurrying(), contextlib.suppress(NotFound):
            await self._discard_if_unread(await self._catalog.read(banks.again, bank))

    async def erase_deleted(self) -> None:
        await self._catalog.erase_deleted()
        await self._compactor.drop_deleted()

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
        shards, every, purgeable = await self._catalog.read(_survey, self._grace)
        busy = False
        all_balanced = True
        for bank in every:
            balanced = False
            with self.troubles[bank.uuid].noting():
                balanced = await self._rebalance(bank, shards)
                busy |= await self._tend(bank, bank.uuid in purgeable)
            all_balanced &= balanced
        await self._settle(shards, every, all_balanced)
        await self._compactor.drop_deleted()
        return busy

    async def _tend(self, bank: Bank, purgeable: bool) -> bool:
        """True if there is more to do at once."""
        catalog = self._catalog
        busy = False
        if bank.stage == Stage.RETIRED:
            await self._discard_if_unread(bank)
            return False
        if bank.stage == Stage.RESTORING:
            if not await catalog.read(leases.encoder, bank, GRACE_SECONDS):
                await catalog.write(banks.discard, bank)
            return False
        if bank.stage != Stage.SERVING and self._directory.serves(bank):
            busy = await catalog.write(rebuilding.advance, bank, Drafter(self._model).split)
            self._indexer.rounds.wake()

        readers = self._readers(bank)
        is_behind = purgeable and bank.horizon < bank.visible_version
        if is_behind and await catalog.read(purging.unread_until, bank, readers) > bank.horizon:
            if await catalog.write(purging.purge, bank, readers):
                self._compactor.purged.add(bank.uuid)
                await catalog.erase_deleted()
            return True
        return await self._compactor.tend(bank) or busy

    async def _discard_if_unread(self, bank: Bank) -> None:
        if await self._catalog.read(purging.unread_until, bank, self._readers(bank)) > bank.version:
            await self._catalog.write(banks.discard, bank)
            await self.erase_deleted()

    async def _rebalance(self, bank: Bank, shards: dict[int, ShardRecord]) -> bool:
        """True if the bank's passages are where they should be."""
        level = any(record.state == State.JOINING for record in shards.values())
        draining = any(record.state == State.DRAINING for record in shards.values())
        if bank.stage not in (Stage.SERVING, Stage.BUILDING) or not (level or draining):
            return True
        if await self._catalog.write(moving.rebalance, bank, level):
            return True
        self._indexer.rounds.wake()
        return False

    async def _settle(self, shards: dict[int, ShardRecord], every: list[Bank], balanced: bool) -> None:
        catalog = self._catalog
        for shard, record in shards.items():
            if record.state == State.JOINING and balanced:
                await catalog.write(topology.set_state, shard, State.ACTIVE, record.state)
            elif record.state == State.DRAINING and await catalog.write(topology.release, shard):
                await self._retire(shard, every)

    async def _retire(self, shard: int, every: list[Bank]) -> None:
        """Between the indexer's rounds: one that still counted the shard would find it empty, and fill it again."""
        catalog = self._catalog
        async with self._indexer.rounds.turn:
            if (await catalog.read(topology.read))[shard].state == State.DRAINING:
                for member in self._cluster.healthy("memory", shard):
                    await self._compactor.drop(member, [bank.uuid for bank in every])
                await catalog.write(topology.set_state, shard, State.DRAINED, State.DRAINING)


def _survey(db: Connection, grace: float) -> tuple[dict[int, ShardRecord], list[Bank], set[str]]:
    return topology.read(db), banks.every(db), purging.with_old_versions(db, grace)
