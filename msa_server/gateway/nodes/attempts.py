"""One piece of a request's work, tried on one node after another."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import TypeAlias

from msa_core.errors import Abandoned, DeadlineExceeded, Exhausted, MsaError, Unavailable
from msa_core.proto import node
from msa_core.runtime.watchdog import Watchdog
from msa_server.gateway import monitoring
from msa_server.gateway.nodes.affinity import Affinity
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.member import Member
from msa_server.gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

# By role, the arithmetic of the nodes that a request began on.
Pins: TypeAlias = dict[str, str]
# The errors that another node may not give.
RETRIED = (Unavailable, Exhausted)


class Attempts:
    """Attempts are counted, so that a request that kills whatever runs it takes only so many nodes with it."""

    def __init__(
        self, cluster: Cluster, affinity: Affinity, settings: GatewaySettings, pins: Pins, near: Member | None = None
    ) -> None:
        """`near` is tried first, whatever its load."""
        self._cluster = cluster
        self._affinity = affinity
        self._settings = settings
        self._pins = pins
        self._near = near
        self._left = settings.attempts
        self._tried: set[Member] = set()

    def for_fork(self, near: Member | None) -> "Attempts":
        """A fresh count, for another generation of the same request."""
        return Attempts(self._cluster, self._affinity, self._settings, self._pins, near)

    async def choose(
        self, role: str, prompt: node.Prompt | None = None, prefers: Callable[[Member], bool] | None = None
    ) -> Member:
        """It can't tell which of an attempt's nodes failed, so it avoids them all where it can.

        Among the rest it takes one that it `prefers`, if there is any.
        """
        members = await self._able(role, prompt.adapter if prompt else "")
        untried = [member for member in members if member not in self._tried]
        if self._near and self._near in untried:
            chosen = self._near
        else:
            candidates = untried or members
            chosen = self._affinity.choose(list(filter(prefers, candidates)) or candidates, prompt)
        self._tried.add(chosen)
        monitoring.note_node(role, chosen.address)
        return chosen

    def pin(self, *members: Member) -> None:
        """The request has begun on these nodes. Only nodes that compute as they do may go on with it."""
        for member in members:
            self._pins.setdefault(member.status.role, member.status.arithmetic)

    def failed(self, error: MsaError) -> None:
        """Raises the error if no attempt is left."""
        self._left -= 1
        if self._left:
            tried = ",".join(sorted({member.address for member in self._tried}))
            log.warning("a request moves to other nodes", extra={"fields": {"from": tried, "cause": error.code.name}})
            return
        if isinstance(error, Unavailable):
            raise Abandoned(f"{error}; that was attempt {self._settings.attempts}, and the last") from None
        raise error

    @contextlib.asynccontextmanager
    async def stage(self, what: str) -> AsyncIterator[None]:
        """Limits the block's time. A caller's own deadline cancels the request, and so comes first if it is sooner."""
        try:
            async with asyncio.timeout(self._settings.stage_seconds):
                yield
        except TimeoutError:
            raise self._too_long(what) from None

    def watchdog(self, what: str, fail: Callable[[Exception], None]) -> Watchdog:
        """The same limit as `stage`, for a wait that comes too often to have a timer each time."""
        return Watchdog(self._settings.stage_seconds, lambda: fail(self._too_long(what)))

    async def _able(self, role: str, adapter: str) -> list[Member]:
        members = await self._cluster.require(role)
        if adapter:
            members = [member for member in members if adapter in member.adapters.values()]
            if not members:
                raise Unavailable(f"no {role} node that is serving has the request's adapter")
        if role in self._pins:
            arithmetic = self._pins[role]
            members = [member for member in members if member.status.arithmetic == arithmetic]
            if not members:
                raise Unavailable(f"the request began on a {role} node with {arithmetic}, and none like it is serving")
        return members

    def _too_long(self, what: str) -> DeadlineExceeded:
        return DeadlineExceeded(f"{what} took more than {self._settings.stage_seconds:g} s")
