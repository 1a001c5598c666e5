"""What can be done to the cluster. Each fault is mended before the next."""

import asyncio
import random
import signal
from typing import NamedTuple

from benchmarks.chaos.cluster import Cluster
from benchmarks.chaos.network import Damage

# Longer than the 4 s after which a silent peer is given up.
_SECONDS = 8
_NODES = ("decode", "prefill", "memory")
_LINKS = (
    ("gateway", "decode"),
    ("prefill", "memory"),
    ("decode", "prefill"),
    ("gateway", "memory"),
    ("gateway", "prefill"),
)


class Signal(NamedTuple):
    role: str
    number: signal.Signals

    @property
    def is_outage(self) -> bool:
        """True if callers may be told to try again."""
        return self.role == "gateway"

    async def strike(self, cluster: Cluster, chance: random.Random) -> None:
        freezes = self.number == signal.SIGSTOP
        daemon = chance.choice([d for d in cluster.daemons if d.role == self.role and (freezes or not d.spared)])
        daemon.process.send_signal(self.number)
        if freezes:
            try:
                await asyncio.sleep(_SECONDS)
            finally:
                daemon.process.send_signal(signal.SIGCONT)
        else:
            await asyncio.to_thread(daemon.process.wait, 120)
            daemon.start()


class Link(NamedTuple):
    """Between one process of each role. Their twins can still reach both."""

    caller: str
    node: str
    damage: Damage

    @property
    def is_outage(self) -> bool:
        return False

    async def strike(self, cluster: Cluster, chance: random.Random) -> None:
        caller, node = (chance.choice([d for d in cluster.daemons if d.role == role]) for role in self[:2])
        await node.relay.spoil(caller.process.pid, self.damage, _SECONDS)


class CatalogRestart(NamedTuple):
    """PostgreSQL ends without a checkpoint, and recovers."""

    @property
    def is_outage(self) -> bool:
        return True

    async def strike(self, cluster: Cluster, chance: random.Random) -> None:
        await asyncio.to_thread(cluster.postgres.stop)
        await asyncio.sleep(chance.uniform(0, 3))
        await asyncio.to_thread(cluster.postgres.start)


Fault = Signal | Link | CatalogRestart

EVERY_FAULT: list[Fault] = [
    *(Signal(role, number) for role in _NODES for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)),
    *(Link(caller, node, damage) for caller, node in _LINKS for damage in Damage),
    *(Signal("gateway", number) for number in (signal.SIGKILL, signal.SIGTERM)),
    CatalogRestart(),
]
