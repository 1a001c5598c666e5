"""One generation on a decode node, as the scheduler sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile

from msa_core.kv.block_keys import BlockKeys
from msa_core.kv.retention import Session
from msa_core.sampling.params import Stopping


class State(Enum):
    """Where its KV is."""

    # Nowhere: it is new, or was preempted and must be computed again.
    ABSENT = auto()
    RECEIVING = auto()
    RESIDENT = auto()
    SWAPPED = auto()
    REMOVED = auto()


class Finish(Enum):
    STOP = auto()
    LENGTH = auto()


@dataclass(eq=False)
class Sequence:
    # Slots that the prompt takes at each layer: an upper bound until its KV has arrived, since a
    # router layer's selection isn't known before it has routed.
    context: list[int]
    # The most tokens that may follow the prompt.
    room: int
    stopping: Stopping
    keys: BlockKeys
    # Lower goes first, and is preempted last.
    rank: float = 0.0
    priority: int = 0
    session: Session | None = None

    state: State = State.ABSENT
    # It isn't removed then, because a rewind can start it again.
    finished: bool = False
    tables: list[list[int]] = field(default_factory=list)
    # By layer: the blocks at the start of its table that the cache gave, or has been offered.
    published: list[int] = field(default_factory=list)
    # Generated and appended; the first `computed` have KV.
    tokens: list[int] = field(default_factory=list)
    computed: int = 0
    # Every layer has slots of its own to write for so many.
    writable: int = 0
    # Since the start or the last rewind.
    generated: int = 0
    rewinds: int = 0

    @property
    def tokens_left(self) -> int:
        return min(self.stopping.max_tokens - self.generated, self.room - len(self.tokens))

    def slots(self, tokens: int) -> list[int]:
        """At each layer, with so many tokens after the prompt."""
        return [slots + tokens for slots in self.context]

    def append(self, token: int) -> Finish | None:
        self.keys.rewrite(len(self.tokens), [token])
        self.tokens.append(token)
        self.generated += 1
        finish = None
        if token in self.stopping.stop_token_ids:
            finish = Finish.STOP
        elif self.tokens_left <= 0:
            finish = Finish.LENGTH
        self.finished = finish is not None
        return finish


@dataclass(frozen=True, kw_only=True)
class Feed:
    """Tokens to run, and where their KV goes."""

    # Tokens after the prompt that come before them.
    start: int
    token_ids: list[int]
    context: list[int]
    tables: list[list[int]]
    # Guesses at the tokens after them, which the step checks.
    draft: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Work(Feed):
    """One sequence's part of a step. A copy, because the sequence may change while the step runs."""

    sequence: Sequence
    rewinds: int
    # These are its last tokens, so the step samples the next.
    samples: bool

    @property
    def stale(self) -> bool:
        sequence = self.sequence
        return sequence.state is not State.RESIDENT or sequence.finished or sequence.rewinds != self.rewinds


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    """How many tokens two texts open alike with."""
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))
