"""One prompt and what follows it, as the scheduler sees them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile
from operator import attrgetter

from msa_core.kv.block_keys import BlockKeys
from msa_core.kv.keys import Chain
from msa_core.kv.retention import Session
from msa_core.sampling.params import Stopping

BY_PLACE = attrgetter("place")


class Status(Enum):
    # It has no KV: it is new, or was preempted and must be computed again.
    WAITING = auto()
    # Its KV is in host memory.
    SWAPPED = auto()
    # A prefill node is sending its KV.
    RECEIVING = auto()
    # Its tokens are going through one stage of the layers.
    PREFILLING = auto()
    # It stands before a router layer, until that layer's memory is here.
    ROUTING = auto()
    DECODING = auto()
    REMOVED = auto()


class Finish(Enum):
    STOP = auto()
    LENGTH = auto()


@dataclass(frozen=True)
class Prompt:
    # The prefix and then the rest.
    length: int
    # The first tokens, which see no memory.
    prefix_tokens: int = 0
    # Positions that are left empty after the prefix.
    position_gap: int = 0
    # Of its LoRA adapter, or -1.
    adapter_id: int = -1
    session: Session | None = None


@dataclass(eq=False)
class BlockTable:
    """A sequence's blocks. On the device they are one row: first the memory's, then the tokens'."""

    row: int
    memory_blocks: list[int]
    token_blocks: list[int]
    # By layer, the slots of `memory_blocks` that are filled.
    memory_lengths: list[int]
    # So many entries of the row are on the device as they are here.
    uploaded: int = 0
    # Of `token_blocks`, so many have been offered to the cache under their full key, and under their lower key.
    published: int = 0
    published_lower: int = 0
    # The slots of so many tokens are in blocks that it alone may write.
    writable: int = 0
    # So many of `token_blocks` have left the sliding window. Those of them beyond the pool's numbers are no blocks.
    slid: int = 0


@dataclass(eq=False, kw_only=True)
class Sequence:
    prompt: Prompt
    # The prompt's, and those that were generated or appended.
    tokens: list[int]
    # `tokens` never grows beyond this.
    max_length: int
    stopping: Stopping
    keys: BlockKeys
    # The most slots that its memory takes at a layer: a bound until it has been prefilled.
    memory_slots: int = 0
    # Its prefill waits for memory before each of these layers.
    halts: tuple[int, ...] = ()
    # A prefill node computes its KV, not this engine.
    remote: bool = False
    # It begins in the lobby, and asks for no blocks until the other node of its handoff is ready.
    parked: bool = False
    # If False, every token goes through the last layer, even one whose KV is cached.
    skips_cached: bool = True
    rank: float = 0.0
    priority: int = 0
    caller: int = 0

    # It is beyond its caller's share of the engine.
    surplus: bool = False
    status: Status = Status.WAITING
    # It isn't removed then, because a rewind can start it again.
    finished: bool = False
    table: BlockTable | None = None
    # The layers that it runs through next, and how many tokens have been through them.
    stage: range = range(0)
    computed: int = 0
    # At its last admission, the tokens that the cache had at all layers, and at the lower ones.
    cached: int = 0
    cached_lower: int = 0
    # Tokens that steps in flight are sampling, and that aren't in `tokens` yet.
    pending: int = 0
    # Since the start or the last rewind.
    generated: int = 0
    # Changes whenever what is in flight for it, a step or a transfer, becomes void.
    epoch: int = 0
    last_scheduled: float = 0.0
    # The halts that its current prefill has yet to pass.
    halts_ahead: list[int] = field(default_factory=list)

    @property
    def blocks(self) -> BlockTable:
        """Of one that is admitted."""
        assert self.table
        return self.table

    @property
    def place(self) -> tuple[bool, float]:
        """Lower goes first, and is preempted last."""
        return self.surplus, self.rank

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.prompt.length

    @property
    def tokens_left(self) -> int:
        """How many more may be sampled, after those in flight."""
        return min(self.stopping.max_tokens - self.generated, self.max_length - len(self.tokens)) - self.pending

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) + self.pending - self.computed

    @property
    def remote_tokens(self) -> int:
        """How many a prefill node computes. After the prompt, the last is left for the step that samples."""
        return len(self.tokens) - self.has_output

    @property
    def appended(self) -> list[int]:
        """Those after the prompt that a prefill node computes."""
        return self.tokens[self.prompt.length : self.remote_tokens]

    def append(self, token: int) -> Finish | None:
        self.tokens.append(token)
        self.generated += 1
        finish = None
        if token in self.stopping.stop_token_ids:
            finish = Finish.STOP
        elif self.generated >= self.stopping.max_tokens or len(self.tokens) >= self.max_length:
            finish = Finish.LENGTH
        self.finished = finish is not None
        return finish

    def inherit(self, other: "Sequence") -> None:
        """Takes what another with the same prompt has learned of its memory."""
        self.keys.selected = other.keys.selected
        self.memory_slots = other.memory_slots
        self.max_length = other.max_length

    def void_steps(self) -> None:
        """Whatever the steps in flight sample for it will be dropped."""
        self.epoch += 1
        self.pending = 0
        self.computed = min(self.computed, len(self.tokens) - 1)


def bare_sequence(tokens: list[int], table: BlockTable) -> Sequence:
    """For running a model without a scheduler: it has no prompt and no memory, and nothing of it is cached."""
    keys = BlockKeys(Chain(""), 0, 0, 0)
    return Sequence(prompt=Prompt(0), tokens=tokens, max_length=0, stopping=Stopping(1), keys=keys, table=table)


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    """How many tokens two texts open alike with."""
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))
