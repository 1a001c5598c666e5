"""A request in an engine, and what the engine tells its owner.

The owner is a service on the event loop. Once it has added a request, only the engine's thread may touch it.
"""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy
from torch import Tensor

from msa_core.engine.sequence import Finish, Sequence
from msa_core.handoff.exporter import Destination
from msa_core.handoff.extent import Extent
from msa_core.sampling.decoding import Decoding
from msa_core.sampling.logprobs import TokenScores


class Prefilled(NamedTuple):
    """The prompt's KV is in the pool, for the first time."""

    cached_slots: int
    # The most tokens that may follow the prompt.
    room: int
    queue_seconds: float
    prompt_scores: list[TokenScores]
    # By layer.
    memory_slots: list[int]


class Token(NamedTuple):
    id: int
    finish: Finish | None
    scores: TokenScores | None


class Rewound(NamedTuple):
    """Tokens from here on follow the rewind. If the appended ones leave it `full`, there are none."""

    full: bool


class Delayed(NamedTuple):
    """Since the last: how long it was left out of steps, and how long others' prompts and documents held it up."""

    paused_seconds: float
    held_up_seconds: float


class Called(NamedTuple):
    """A parked prompt's turn has come, so its decode node should now reserve blocks."""


class NeedsTurn(NamedTuple):
    """It is parked until a prefill node is about to run its prompt."""

    epoch: int
    # As in NeedsKV.
    token_ids: list[int]
    memory_slots: int


class NeedsKV(NamedTuple):
    """It has blocks, which a prefill node must fill. That happens again after a preemption that dropped them."""

    epoch: int
    # Those to compute after the prompt.
    token_ids: list[int]
    # By layer, the first tokens, which the cache had.
    held_tokens: list[int]
    memory_slots: int


class NeedsMemory(NamedTuple):
    """It stands before `layer`. With a `query` it needs that layer's selection, and without one those of all layers."""

    epoch: int
    layer: int
    query: Tensor | None


Output: TypeAlias = Prefilled | Token | Rewound | Delayed | Called | Exception
Need: TypeAlias = NeedsTurn | NeedsKV | NeedsMemory


class RouterHook(NamedTuple):
    # Indices into the request's tokens.
    routing_tokens: numpy.ndarray
    # From a layer, and the routing tokens' input to it.
    query: Callable[[int, Tensor], Tensor]


class Embedded(NamedTuple):
    """Tokens whose embeddings are given, as an image's are."""

    # In rising order.
    indices: numpy.ndarray
    embeddings: Tensor

    def within(self, start: int, stop: int, offset: int) -> "Embedded":
        """Those from `start` to `stop`, numbered from `offset`."""
        first, last = self.indices.searchsorted([start, stop])
        return Embedded(self.indices[first:last] - start + offset, self.embeddings[first:last])


def ignore(output: Output) -> None:
    """The listener of a request that nobody is waiting for."""


@dataclass(eq=False, kw_only=True)
class Request(Sequence):
    decoding: Decoding = field(default_factory=Decoding)
    # Set if it routes in this engine.
    router: RouterHook | None = None
    # Set if its prompt has images, and runs in this engine.
    images: Embedded | None = None
    # Set if its KV is for a decode node. That holds so many of the first tokens, by layer.
    destination: Destination | None = None
    held_there: list[int] = field(default_factory=list)
    # If set, the prompt's tokens are scored, each with so many alternatives.
    prompt_logprobs: int | None = None
    prompt_hidden_states: bool = False
    # Called on the event loop.
    listener: Callable[[Output], None] = ignore
    # For whoever supplies its KV or its memory, on the event loop.
    needs: asyncio.Queue[Need] = field(default_factory=asyncio.Queue)
    # If set, it gets each token in the listener's place, on the engine's thread and before the next step.
    steer: Callable[["Request", TokenScores], None] | None = None

    arrived: float = field(default_factory=time.perf_counter)
    queue_seconds: float | None = None
    prompt_scores: list[TokenScores] = field(default_factory=list)
    # What multi-token prediction expects after its last sampled token.
    foreseen: list[int] = field(default_factory=list)
    # Its listener has had `Prefilled`.
    announced: bool = False
    # Since then, or since its last rewind, it has waited only for tokens. The delays are those not yet told.
    answering_since: float = math.inf
    paused_seconds: float = 0.0
    held_up_seconds: float = 0.0

    @property
    def constrained(self) -> bool:
        return bool(self.decoding.rules and self.decoding.rules.constraint)

    def route_at(self, layers: tuple[int, ...], router: RouterHook) -> None:
        self.halts = layers
        self.keys.lower_layers = layers[0]
        self.router = router

    def extent(self, held_tokens: list[int], tokens: int) -> Extent:
        return Extent(list(self.blocks.memory_blocks), list(self.blocks.token_blocks), held_tokens, tokens)

    def positions(self, indices: numpy.ndarray) -> numpy.ndarray:
        after_prefix = indices >= self.prompt.prefix_tokens
        return numpy.where(after_prefix, indices + self.prompt.position_gap, indices).astype(numpy.int32)
