"""One node, as a gateway knows it."""

import asyncio
from dataclasses import dataclass, field

from msa_core.proto import api
from msa_core.runtime.waits import Waits


@dataclass(eq=False)
class Member:
    address: str
    # The last that it reported, with our own verdict in `healthy` and `problem`.
    status: api.NodeStatus = field(default_factory=api.NodeStatus)
    mismatched: bool = False
    # As in an InfoResponse, and in the next InfoRequest.
    epoch: int = 0
    caught_up_epoch: int = 0
    # Digests, by name.
    adapters: dict[str, str] = field(default_factory=dict)
    # This gateway's calls in flight.
    calls: int = 0
    # Those that were, when it last reported.
    calls_then: int = 0
    # When the probe that gave `status` began, and the one that is under way.
    probed_at: float = 0.0
    probe: asyncio.Task[None] | None = None
    # Given up if it is stuck. One that has died fails its calls by itself, and one that drains ends them.
    waits: Waits = field(default_factory=Waits)

    @property
    def load(self) -> int:
        """Our own calls, which are exact, and other gateways' as of its last report."""
        return self.calls + max(0, self.status.requests_running + self.status.requests_waiting - self.calls_then)
