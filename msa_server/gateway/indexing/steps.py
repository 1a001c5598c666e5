"""One step of a bank's pending work: finds how far its replicas are, shows what they all have, and feeds them."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from msa_core.proto import api
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.catalog import banks, log
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.indexing.feeder import Feeder
from msa_server.gateway.indexing.replicas import Replica, Replicas
from msa_server.gateway.indexing.trouble import Trouble


@dataclass
class BankState:
    """What the last step found."""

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
    # The shards that the bank is on. None before the first step.
    shards: set[int] | None = None
    # The epochs of the memory nodes that have been seen to hold a visible version.
    caught_up: set[int] = field(default_factory=set)


class Steps:
    def __init__(self, catalog: Database, replicas: Replicas, feeder: Feeder, directory: BankDirectory) -> None:
        self._catalog = catalog
        self._replicas = replicas
        self._feeder = feeder
        self._directory = directory

    async def take(self, bank: Bank, state: BankState, goes_on: Callable[[], bool], notify: Callable[[], None]) -> bool:
        """False if there was nothing that we can do. It encodes on while `goes_on`, and calls `notify` with news."""
        state.shards = set(bank.shards)
        if bank.settings.lacks_encoders and self._directory.serves(bank):
            await self._directory.give_encoders(bank)
            return True
        if not bank.version or bank.settings.lacks_encoders:
            return False

        replicas = await self._survey(bank, state, bank.version)
        notify()
        furthest = _furthest(replicas)
        laggards = [replica for replica in replicas if replica.position < furthest[replica.shard]]
        state.lagging = len(laggards)
        worked = False
        with state.repair_trouble.noting():
            worked = await self._feeder.repair(bank, laggards, furthest, replicas)
        if min(furthest.values(), default=bank.version) >= bank.version:
            return worked

        # Those that have caught up take the next stretch with the others.
        replicas = await self._replicas.of(bank) if worked else replicas
        leaders = [replica for replica in replicas if replica.position == furthest[replica.shard]]
        if len({replica.shard for replica in leaders}) < len(furthest):
            return True
        repairing = worked
        async with aclosing(self._feeder.advance(bank, leaders, replicas, lambda: goes_on() and not repairing)) as sent:
            async for position in sent:
                worked = True
                reached = _furthest(await self._survey(await self._catalog.read(banks.again, bank), state, position))
                notify()
                if any(reached.get(shard, 0) < position for shard in furthest):
                    break  # A shard has missed a stretch, and so would ignore those that follow.
        return worked

    async def _survey(self, bank: Bank, state: BankState, delivered: int) -> list[Replica]:
        """Makes visible what every shard has, up to `delivered`, beyond which failures may not be on record yet."""
        replicas = await self._replicas.of(bank)
        state.lags = {r.shard: max(0, bank.version - r.position) for r in sorted(replicas, key=lambda r: -r.position)}
        after = min([delivered, *_furthest(replicas).values()])
        visible = bank.visible_version
        if after > visible:
            visible = await self._catalog.write(bank.name, log.mark_visible, bank, after)
        state.reached = min(after, visible)
        state.caught_up = {replica.epoch for replica in replicas if replica.position >= visible}
        await self._count(bank, state, after)
        return replicas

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


def _furthest(replicas: list[Replica]) -> dict[int, int]:
    """By shard, the position of its foremost replica."""
    return {replica.shard: replica.position for replica in sorted(replicas, key=lambda replica: replica.position)}
