"""One piece of a request's work, tried on one node after another."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeAlias

from msa_core.errors import Abandoned, DeadlineExceeded, Exhausted, MsaError, Unavailable
from msa_core.proto import node
from msa_core.runtime.watchdog import Watchdog
from msa_server.gateway.nodes.affinity import Affinity
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.member import Member
from msa_server.gateway.settings import GatewaySettings

# Brings a prompt's list of shards up to date.
Refresh: TypeAlias = Callable[[node.Memory], Awaitable[None]]
# By role, the arithmetic of the nodes that a request began on.
Pins: TypeAlias = dict[str, str]
# What another node may not answer too.
RETRIED = (Unavailable, Exhausted)


class Attempts:
    """They are counted, so that a request that kills whatever runs it takes only so many nodes with it."""

    def __init__(
        self,
        cluster: Cluster,
        affinity: Affinity,
        settings: GatewaySettings,
        refresh: Refresh | None,
        pins: Pins,
        near: Member | None,
    ) -> None:
        """`near` is tried first, whatever its load."""
        self._near = near
        self._pins = pins
        self._cluster = cluster
        self._affinity = affinity
        self._settings = settings
        self._refresh = refresh
        self._left = settings.attempts
        self._tried: set[Member] = set()

    async def choose(self, role: str, prompt: node.Prompt | None) -> Member:
        """It can't tell which of an attempt's nodes failed, so it avoids them all where it can."""
        members = await self._cluster.require(role)
        if prompt and prompt.adapter and not (members := [m for m in members if prompt.adapter in m.adapters.values()]):
            raise Unavailable(f"no {role} node that is serving has the request's adapter")
        if role in self._pins:
            members = [member for member in members if member.status.arithmetic == self._pins[role]]
        if not members:
            raise Unavailable(
                f"the request began on a {role} node with {self._pins[role]}, and none like it is serving"
            )
        fresh = [member for member in members if member not in self._tried]
        chosen = self._near if self._near and self._near in fresh else self._affinity.choose(fresh or members, prompt)
        self._tried.add(chosen)
        return chosen

    def pin(self, *members: Member) -> None:
        """The request has begun on these. Only nodes that compute as they do may go on with it."""
        for member in members:
            self._pins.setdefault(member.status.role, member.status.arithmetic)

    async def failed(self, error: MsaError, prompt: node.Prompt | None) -> None:
        """Raises it if that was the last."""
        self._left -= 1
        if not self._left and isinstance(error, Unavailable):
            raise Abandoned(f"{error}; that was attempt {self._settings.attempts}, and the last") from None
        if not self._left:
            raise error
        if prompt and prompt.HasField("memory") and self._refresh:
            await self._refresh(prompt.memory)

    @contextlib.asynccontextmanager
    async def stage(self, what: str) -> AsyncIterator[None]:
        """A caller's own deadline cancels the request, and so comes first if it is sooner."""
        try:
            async with asyncio.timeout(self._settings.stage_seconds):
                yield
        except TimeoutError:
            raise self._too_long(what) from None

    def watchdog(self, what: str, fail: Callable[[Exception], None]) -> Watchdog:
        """As `stage`, for one that comes too often to have a timer each time."""
        return Watchdog(self._settings.stage_seconds, lambda: fail(self._too_long(what)))

    def _too_long(self, what: str) -> DeadlineExceeded:
        return DeadlineExceeded(f"{what} took more than {self._settings.stage_seconds:g} s")
