"""What prefill and decode nodes send back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from msa_core.proto import api
from msa_core.routing import Hit, Selections

# The gateway only hands a token's scores on. They may hold a whole vocabulary's logits, so they aren't unpacked.
Scores: TypeAlias = api.ScoredToken


class Handoff(NamedTuple):
    """As in node.proto. All are 0 for a prompt that ran on the node that answers."""

    bytes: int
    seconds: float
    overlapped_seconds: float


@dataclass(frozen=True)
class Prefilled:
    selections: Selections
    # The slots, over all layers, that the prefill node had cached.
    cached_slots: int
    routing_seconds: float
    queue_seconds: float
    # If asked for: those of all but the first of the prompt's `token_ids`.
    prompt_scores: Sequence[Scores]
    # The most tokens that may follow the prompt.
    room: int
    handoff: Handoff


@dataclass
class Delays:
    """As in Timings."""

    paused_seconds: float = 0.0
    held_up_seconds: float = 0.0


@dataclass
class TokenBatch:
    """Consecutive tokens of one generation, which arrived before it next read."""

    ids: list[int] = field(default_factory=list)
    # One for each token if the generation has a Report, and otherwise none.
    scores: list[Scores] = field(default_factory=list)
    is_last: bool = False


@dataclass(frozen=True)
class Beam:
    score: float
    tokens: TokenBatch


class Retrieved(NamedTuple):
    """An adapted bank's best passages, as in a RetrieveResponse."""

    by_meaning: list[Hit]
    by_terms: list[Hit]
