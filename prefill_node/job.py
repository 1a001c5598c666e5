"""One prompt's stay on a prefill node."""

import asyncio
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from msa_core.proto import node
from msa_core.routing import Hit
from msa_core.sampling.params import Sampling
from msa_core.telemetry.tracing import PARENTS
from prefill_node.prompt import Prompt
from prefill_node.routing.router import Router


@dataclass(frozen=True)
class Handoff:
    """What a decode node wants of a prompt."""

    sampling: Sampling
    # By layer, the first slots, which it has cached.
    held_slots: Sequence[int]
    int8: bool = False
    # If set, its tokens are scored, each with so many alternatives.
    prompt_logprobs: int | None = None


@dataclass(eq=False)
class Job:
    prompt: Prompt
    # Lower goes first.
    rank: float
    # Set if the prompt routes.
    router: Router | None = None
    # With neither this nor a router, the job only fills the cache.
    handoff: Handoff | None = None
    # Hits to report per layer, if more than top-k.
    depth: int = 0
    # Running answers wait for it, where they share its process.
    urgent: bool = False
    selections: dict[int, list[Hit]] = field(default_factory=dict)
    # The job's own send buffer, which holds at most its own KV: the batch never waits for a reader.
    outbox: asyncio.Queue[node.PrefillResponse | Exception] = field(default_factory=asyncio.Queue)
    abandoned: bool = False
    arrived: float = field(default_factory=time.perf_counter)
    traces: tuple[str, ...] = field(default_factory=PARENTS.get)

    @property
    def stops(self) -> tuple[int, ...]:
        """The layers at which it routes."""
        memory = self.prompt.memory
        return self.router.layers[: memory.routing_layers] if self.router and memory else ()

    @property
    def scored(self) -> bool:
        return bool(self.handoff and self.handoff.prompt_logprobs is not None)

    @property
    def split(self) -> int:
        """The first layer that has to do with memory. Those below it are the same for any selections."""
        return min([*self.stops, *(self.prompt.memory.layers if self.prompt.memory else ())], default=0)

    @property
    def kind(self) -> Hashable:
        """Jobs of one kind can share a batch."""
        memory = self.prompt.memory
        shards = memory and (memory.bank.uuid, bool(memory.given), *(shard.index for shard in memory.shards))
        return (self.handoff is None, self.stops, self.split, shards)
