"""Brings every replica up to its bank's log. Each bank's steps run beside the others', so none waits for a load.

It keeps nothing that it can't find again by asking the replicas, so the same loop serves a first
load, a load that was interrupted, a move, and a replica that lost its disk.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from msa_core.errors import MsaError
from msa_core.runtime.tasks import cancel
from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.banks import Bank, Head, Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.indexing.rounds import WATCHED_SECONDS, Rounds
from msa_server.gateway.indexing.steps import BankState, Steps
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.member import Member

_STEPS_AT_ONCE = 16
# A pipeline of encoding drains after this long, so that the next step finds the replicas and nodes as they now are.
_LONGEST_STEP_SECONDS = 60.0
# The replicas of a bank that has nothing to do are asked again after this long, or later if there are many banks.
_RECHECK_SECONDS = 10.0
_RECHECKS_PER_SECOND = 2
# Of all the banks together whose work is stuck, or is another gateway's.
_RETRIES_PER_SECOND = 50
_STORED = "the change is stored, but not visible yet"


@dataclass
class _Turn:
    """When a bank is next due a step, unless its version or the memory nodes change first."""

    version: int = -1
    nodes: object = None
    due: float = 0.0
    settled: bool = False


class Indexer:
    def __init__(self, catalog: Database, cluster: Cluster, steps: Steps) -> None:
        self.states: defaultdict[str, BankState] = defaultdict(BankState)
        self.rounds = Rounds(self._round)
        # Called when a bank was deleted during a step, whose append may have landed after the drop.
        self.on_vanished: Callable[[str], None] = lambda _: None
        self._turns: dict[str, _Turn] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        # The banks that are due a step, and wait for another's to end.
        self._queued = 0
        self._unsettled = 0
        # Steps that began before this moment are asked to end.
        self._interrupted = 0.0
        self._catalog = catalog
        self._cluster = cluster
        self._steps = steps

    async def run(self) -> None:
        try:
            await self.rounds.run()
        finally:
            await cancel(*self._running.values())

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
        return [self.states[uuid] for uuid in self._turns]

    async def catch_up(self, bank: Bank) -> None:
        """Does all the work of a bank that the loop leaves alone."""
        while await self._step(await self._catalog.read(banks.again, bank)):
            pass

    async def end_steps(self) -> None:
        """Returns once every step under way has read the catalog later than this call."""
        self._interrupted = time.monotonic()
        if self._running:
            await asyncio.wait(self._running.values())

    async def _round(self) -> bool:
        heads = await self._catalog.read(banks.heads)
        self.rounds.pace(len(heads))
        for uuid in self.states.keys() - heads.keys():
            del self.states[uuid]
        active = [uuid for uuid, head in heads.items() if head.stage in (Stage.SERVING, Stage.BUILDING)]
        self._turns = {uuid: self._turns.get(uuid) or _Turn() for uuid in active}
        self._unsettled = sum(not turn.settled for turn in self._turns.values())

        due = self._due(heads)
        room = _STEPS_AT_ONCE - len(self._running)
        for uuid in due[:room]:
            self._running[uuid] = asyncio.create_task(self._take_turn(uuid, self._turns[uuid], heads[uuid].version))
        self._queued = len(due[room:])
        self._vouch(heads)
        return False

    def _due(self, heads: dict[str, Head]) -> list[str]:
        """Those with new writes go first, and the rest as they fell due."""
        nodes = self._memory_nodes()
        now = time.monotonic()
        places = {}
        for uuid, turn in self._turns.items():
            head = heads[uuid]
            is_written = turn.version != head.version
            if (is_written or turn.due <= now or turn.nodes != nodes) and uuid not in self._running:
                places[uuid] = (not is_written or head.visible_version == head.version, min(turn.due, now))
        return sorted(places, key=places.__getitem__)

    async def _take_turn(self, uuid: str, turn: _Turn, version: int) -> None:
        state = self.states[uuid]
        turn.version, turn.nodes = version, self._memory_nodes()
        worked = False
        try:
            with state.trouble.noting():
                if bank := await self._catalog.read(banks.by_uuid, uuid):
                    worked = await self._step(bank)
            if (worked or state.trouble.error) and not await self._exists(uuid):
                self.on_vanished(uuid)
        finally:
            del self._running[uuid]
        turn.settled = not worked and state.reached >= version and not state.lagging and not state.trouble.error
        turn.due = time.monotonic() + (0 if worked else self._pause(turn.settled))
        self.rounds.notify()
        if worked or turn.settled or self._queued:
            self.rounds.wake()

    async def _step(self, bank: Bank) -> bool:
        began = time.monotonic()
        nodes = self._memory_nodes()

        def goes_on() -> bool:
            is_recent = began > max(self._interrupted, time.monotonic() - _LONGEST_STEP_SECONDS)
            is_in_the_way = self._queued and len(self._running) == _STEPS_AT_ONCE
            return is_recent and not is_in_the_way and self._memory_nodes() == nodes

        async with self._cluster.memory_work.waiting():
            return await self._steps.take(bank, self.states[bank.uuid], goes_on, self.rounds.notify)

    async def _exists(self, uuid: str) -> bool:
        try:
            return await self._catalog.read(banks.by_uuid, uuid) is not None
        except MsaError:
            return True

    def _pause(self, settled: bool) -> float:
        if settled:  # Spread at random, so that the banks that a restart stirred don't come back together.
            return max(_RECHECK_SECONDS, len(self._turns) / _RECHECKS_PER_SECOND * random.uniform(0.5, 1.5))
        return max(WATCHED_SECONDS / 2, self._unsettled / _RETRIES_PER_SECOND)

    def _memory_nodes(self) -> object:
        """A value that changes when a replica may have lost something: it restarts, or falls back from damage."""
        return hash(
            tuple((member.address, member.epoch, member.setbacks) for member in self._cluster.healthy("memory"))
        )

    def _vouch(self, heads: dict[str, Head]) -> None:
        """Finds the memory nodes that could now serve their shard alone. Their next probe tells them."""
        for member in self._cluster.healthy("memory"):
            readable = (uuid for uuid, head in heads.items() if head.stage == Stage.SERVING and head.visible_version)
            if member.caught_up_epoch != member.epoch and all(_holds(member, self.states[uuid]) for uuid in readable):
                member.caught_up_epoch = member.epoch


def _holds(member: Member, state: BankState) -> bool:
    return state.shards is not None and (member.status.shard not in state.shards or member.epoch in state.caught_up)
