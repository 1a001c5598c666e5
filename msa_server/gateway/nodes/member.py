"""One node, as a gateway knows it."""

import asyncio
from dataclasses import dataclass, field

from msa_core.proto import api
from msa_core.runtime.waits import Waits


@dataclass(eq=False)
class Member:
    address: str
    # A node of both roles is two members at one address. This is the one that stands for its prefill node.
    as_prefill: bool = False
    both_roles: bool = False
    # The last that it reported, with our own verdict in `healthy` and `problem`.
    status: api.NodeStatus = field(default_factory=api.NodeStatus)
    mismatched: bool = False
    # As in an InfoResponse, and in the next InfoRequest.
    epoch: int = 0
    caught_up_epoch: int = 0
    setbacks: int = 0
    warnings: list[str] = field(default_factory=list)
    # Digests, by name.
    adapters: dict[str, str] = field(default_factory=dict)
    # The tokens of this gateway's calls in flight.
    tokens: int = 0
    # Those that there were, when it last reported.
    tokens_then: int = 0
    # When the probe that gave `status` began, and the one that is under way.
    probed_at: float = 0.0
    probe: asyncio.Task[None] | None = None
    # Given up if it is stuck. One that has died fails its calls by itself, and one that drains ends them.
    waits: Waits = field(default_factory=Waits)

    @property
    def fields(self) -> dict[str, object]:
        """For the log."""
        shard = {"shard": self.status.shard} if self.status.HasField("shard") else {}
        return {"node_role": self.status.role, "node": self.address, **shard}

    @property
    def load(self) -> int:
        """As `NodeStatus.load_tokens`: our own, which are up to date, and the rest as of its last report."""
        return self.tokens + max(0, self.status.load_tokens - self.tokens_then)

    def has_room_for(self, tokens: int) -> bool:
        return self.load + tokens <= self.status.kv_tokens_total
