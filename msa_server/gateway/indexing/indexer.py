"""Brings every replica up to its bank's log.

It keeps nothing that it can't find again by asking the replicas, so the same loop serves a first
load, a load that was interrupted, a move, and a replica that lost its disk.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from msa_core.proto import api
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.catalog import banks, log
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.indexing.feeder import Feeder
from msa_server.gateway.indexing.replicas import Replicas
from msa_server.gateway.indexing.rounds import Rounds
from msa_server.gateway.indexing.trouble import Trouble
from msa_server.gateway.nodes.cluster import Cluster

_RECHECK_SECONDS = 10.0
_STORED = "the change is stored, but not visible yet"


@dataclass
class BankState:
    # The latest version that is visible and that some replica of every shard has.
    reached: int = 0
    progress: api.Progress | None = None
    # The positions up to which `progress` counts what is done, and the total.
    counted: tuple[int, int] = (0, 0)
    lagging: int = 0
    trouble: Trouble = field(default_factory=Trouble)
    # A replica that can't catch up holds up nobody.
    repair_trouble: Trouble = field(default_factory=Trouble)
    # By shard, how far its last replica is behind the log.
    lags: dict[int, int] = field(default_factory=dict)
    # The epochs of the memory nodes that have been seen to hold a visible version.
    caught_up: set[int] = field(default_factory=set)
    # Set while there is nothing to do: the version and the memory nodes that this was true of, and since when.
    settled: object = None
    checked: float = 0.0


class Indexer:
    def __init__(
        self, catalog: Database, cluster: Cluster, replicas: Replicas, feeder: Feeder, directory: BankDirectory
    ) -> None:
        self.states: defaultdict[str, BankState] = defaultdict(BankState)
        self.rounds = Rounds(self._round)
        # Called when a bank was deleted during a round, whose append may have landed after the drop.
        self.on_vanished: Callable[[], None] = lambda: None
        self._stepped: set[str] = set()
        # By address and epoch, each memory node's chunks at the last round, and how often any has had fewer.
        self._chunks: dict[tuple[str, int], int] = {}
        self._losses = 0
        self._catalog = catalog
        self._cluster = cluster
        self._replicas = replicas
        self._feeder = feeder
        self._directory = directory

    async def wait(self, bank: Bank, version: int) -> None:
        """Until `version` is visible: in this bank, or in the one that it is reindexed into meanwhile."""
        began = time.monotonic()
        self.rounds.wake()
        while self.states[bank.uuid].reached < version:
            await self.rounds.next()
            if self.states[bank.uuid].reached >= version:
                return
            latest = await self._catalog.read(banks.current, bank)
            if latest.uuid != bank.uuid:
                bank, version = latest, latest.version
            self.states[bank.uuid].trouble.raise_if_lasting(began, _STORED)

    def active(self) -> list[BankState]:
        return [self.states[uuid] for uuid in self._stepped]

    async def catch_up(self, bank: Bank) -> None:
        """Does all the work of a bank that the loop leaves alone."""
        while await self._step(await self._catalog.read(banks.again, bank)):
            pass

    async def _round(self) -> bool:
        every = await self._catalog.read(banks.every)
        if self._stepped - {bank.uuid for bank in every}:
            self.on_vanished()
        active = [bank for bank in every if bank.stage in (Stage.SERVING, Stage.BUILDING)]
        self._stepped = {bank.uuid for bank in active}
        nodes = self._memory_nodes()
        worked = False
        for bank in active:
            state = self.states[bank.uuid]
            now = time.monotonic()
            if state.settled == (bank.version, nodes) and now - state.checked <= _RECHECK_SECONDS:
                continue
            with state.trouble.noting():
                worked |= await self._step(bank)
            done = state.reached >= bank.version and not state.lagging and not state.trouble.error
            state.settled = (bank.version, nodes) if done else None
            state.checked = now
        self._vouch([bank for bank in every if bank.stage == Stage.SERVING and bank.visible_version])
        return worked

    def _memory_nodes(self) -> object:
        """A value that changes when a replica may have lost something: it restarts, or falls back from damage.

        It stays as it is while nodes only gain chunks, so that a load into one bank doesn't stir all the others.
        """
        chunks = {(member.address, member.epoch): member.status.chunks for member in self._cluster.healthy("memory")}
        self._losses += any(count < self._chunks.get(node, 0) for node, count in chunks.items())
        self._chunks = chunks
        return set(chunks), self._losses

    def _vouch(self, readable: list[Bank]) -> None:
        """Finds the memory nodes that could now serve their shard alone. Their next probe tells them."""
        for member in self._cluster.healthy("memory"):
            own = (bank for bank in readable if member.status.shard in bank.shards)
            if all(member.epoch in self.states[bank.uuid].caught_up for bank in own):
                member.caught_up_epoch = member.epoch

    async def _step(self, bank: Bank) -> bool:
        """Does one piece of the bank's pending work. False if there is none that we can do."""
        state = self.states[bank.uuid]
        if bank.settings.lacks_encoders and self._directory.serves(bank):
            await self._directory.give_encoders(bank)
            return True
        if not bank.version or bank.settings.lacks_encoders:
            return False
        async with self._cluster.memory_work.waiting():
            return await self._feed(bank, state)

    async def _feed(self, bank: Bank, state: BankState) -> bool:
        replicas = await self._replicas.of(bank)
        state.lags = {r.shard: max(0, bank.version - r.position) for r in sorted(replicas, key=lambda r: -r.position)}
        furthest = {r.shard: r.position for r in sorted(replicas, key=lambda replica: replica.position)}
        after, visible = min(furthest.values(), default=bank.version), bank.visible_version
        if after > visible:
            visible = await self._catalog.write(log.mark_visible, bank, after)
        state.reached = min(after, visible)
        state.caught_up = {replica.epoch for replica in replicas if replica.position >= visible}
        self.rounds.notify()
        await self._count(bank, state, after)

        laggards = [replica for replica in replicas if replica.position < furthest[replica.shard]]
        state.lagging, repaired = len(laggards), False
        with state.repair_trouble.noting():
            repaired = await self._feeder.repair(bank, laggards, furthest, replicas)
        if after >= bank.version:
            return repaired
        # Those that have caught up take the next stretch with the others.
        replicas = await self._replicas.of(bank) if repaired else replicas
        leaders = [replica for replica in replicas if replica.position == furthest[replica.shard]]
        if len({replica.shard for replica in leaders}) < len(furthest):
            return True
        return await self._feeder.advance(bank, leaders, replicas) or repaired

    async def _count(self, bank: Bank, state: BankState, after: int) -> None:
        if after >= bank.version:
            state.progress = None
            return
        if not state.progress or after < state.counted[0]:
            state.progress, state.counted = api.Progress(stage="encoding"), (after, after)
        catalog, progress, (done, total) = self._catalog, state.progress, state.counted
        progress.total_tokens += await catalog.read(log.tokens, bank, total, bank.version)
        progress.done_tokens += await catalog.read(log.tokens, bank, done, after)
        state.counted = (after, bank.version)
