"""One node, as a gateway knows it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from msa_core.errors import Unavailable
from msa_core.proto import api


@dataclass(eq=False)
class Member:
    address: str
    # The last that it reported, with our own verdict in `healthy` and `problem`.
    status: api.NodeStatus = field(default_factory=api.NodeStatus)
    mismatched: bool = False
    cache_epoch: int = 0
    # This gateway's calls in flight.
    calls: int = 0
    # Those that were, when it last reported.
    calls_then: int = 0
    # When the probe that gave `status` began, and the one that is under way.
    probed_at: float = 0.0
    probe: asyncio.Task[None] | None = None
    _waits: set[asyncio.Timeout] = field(default_factory=set)

    @property
    def load(self) -> int:
        """Our own calls, which are exact, and other gateways' as of its last report."""
        return self.calls + max(0, self.status.requests_running + self.status.requests_waiting - self.calls_then)

    @contextlib.asynccontextmanager
    async def awaited(self) -> AsyncIterator[None]:
        """A wait for this node, which `give_up` ends."""
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            if not wait.expired():
                raise
            raise Unavailable(
                f"the {self.status.role} node at {self.address} is stuck: {self.status.problem}"
            ) from None

    def give_up(self) -> None:
        """For a node that is stuck. One that has died fails its calls by itself, and one that drains ends them."""
        while self._waits:
            self._waits.pop().reschedule(0)
