"""Decides which sequences hold blocks and which tokens run next. No tensors and no I/O.

A sequence waits until blocks for its whole life are free, receives its prompt's KV, and runs until
it finishes. It keeps its blocks until it is removed, because a rewind can start it again.
"""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto

from msa_core.blocks import BlockManager
from msa_core.errors import InvalidArgument
from msa_core.sampling import Stopping


class State(Enum):
    WAITING = auto()
    RECEIVING = auto()
    RUNNING = auto()
    FINISHED = auto()
    REMOVED = auto()


class Finish(Enum):
    STOP = auto()
    LENGTH = auto()


@dataclass(eq=False)
class Sequence:
    # Slots that the prompt takes at each layer: an upper bound until its KV has arrived, since a
    # router layer's selection isn't known before it has routed.
    context: list[int]
    # Slots for the tokens after the prompt.
    room: int
    stopping: Stopping
    state: State = State.WAITING
    tables: list[list[int]] = field(default_factory=list)
    # Generated and appended; the first `computed` have KV.
    tokens: list[int] = field(default_factory=list)
    computed: int = 0
    # Since the start or the last rewind.
    generated: int = 0
    rewinds: int = 0


@dataclass(frozen=True)
class Work:
    """One sequence's part of a step. A copy, because the sequence may change while the step runs."""

    sequence: Sequence
    rewinds: int
    start: int
    token_ids: list[int]
    context: list[int]
    tables: list[list[int]]

    @property
    def stale(self) -> bool:
        return self.sequence.state is not State.RUNNING or self.sequence.rewinds != self.rewinds


class Scheduler:
    def __init__(self, blocks: BlockManager, max_sequences: int = 256) -> None:
        self.blocks = blocks
        self.waiting: deque[Sequence] = deque()
        self.admitted: list[Sequence] = []
        self._max_sequences = max_sequences

    def add(self, sequence: Sequence) -> None:
        """Queues it, with its room cut to what an empty pool holds. Refuses what could never run."""
        room = bisect_right(
            range(1, sequence.room + 1), self.blocks.total, key=lambda room: self._needed(sequence, room)
        )
        if not room:
            pool = self.blocks.total // len(sequence.context) * self.blocks.block_size
            raise InvalidArgument(
                f"the prompt and its memory need up to {max(sequence.context) + 1} tokens of KV cache, "
                f"and the decode pool holds {pool}; raise --kv-tokens"
            )
        sequence.room = room
        self.waiting.append(sequence)

    def admit(self) -> list[Sequence]:
        """Gives blocks to waiting sequences, strictly in order, so that a large one isn't starved."""
        admitted = []
        while self.waiting and len(self.admitted) < self._max_sequences:
            sequence = self.waiting[0]
            if self._needed(sequence, sequence.room) > self.blocks.free:
                break
            sequence.tables = [self.blocks.allocate(slots + sequence.room) for slots in sequence.context]
            sequence.state = State.RECEIVING
            self.admitted.append(self.waiting.popleft())
            admitted.append(sequence)
        return admitted

    def received(self, sequence: Sequence, layer: int, slots: int) -> None:
        """Records a layer's true context, and gives back what was reserved beyond it."""
        if slots > sequence.context[layer]:
            raise InvalidArgument(f"layer {layer} sent {slots} slots of KV; {sequence.context[layer]} are reserved")
        sequence.context[layer] = slots
        self.blocks.shrink(sequence.tables[layer], slots + sequence.room)

    def schedule(self) -> list[Work]:
        return [
            Work(s, s.rewinds, s.computed, s.tokens[s.computed :], s.context, s.tables)
            for s in self.admitted
            if s.state is State.RUNNING
        ]

    def advance(self, sequence: Sequence, token: int) -> Finish | None:
        """Records the token sampled after all earlier ones, the first of them by the prefill node."""
        sequence.computed = len(sequence.tokens)
        sequence.tokens.append(token)
        sequence.generated += 1
        finish = None
        if token in sequence.stopping.stop_token_ids:
            finish = Finish.STOP
        elif sequence.generated >= sequence.stopping.max_tokens or len(sequence.tokens) >= sequence.room:
            finish = Finish.LENGTH
        sequence.state = State.FINISHED if finish else State.RUNNING
        return finish

    def rewind(self, sequence: Sequence, keep: int, token_ids: list[int], stopping: Stopping) -> bool:
        """Keeps the first `keep` tokens and appends others. False if there is no room to go on."""
        if sequence.state not in (State.RUNNING, State.FINISHED) or not 0 <= keep <= len(sequence.tokens):
            raise InvalidArgument(f"can't keep {keep} of {len(sequence.tokens)} tokens")
        sequence.tokens[keep:] = token_ids
        sequence.computed = min(sequence.computed, keep)
        sequence.stopping, sequence.generated = stopping, 0
        sequence.rewinds += 1
        sequence.state = State.RUNNING if len(sequence.tokens) < sequence.room else State.FINISHED
        return sequence.state is State.RUNNING

    def halt(self, sequence: Sequence) -> None:
        """Schedules it no more."""
        sequence.state = State.FINISHED

    def remove(self, sequence: Sequence) -> None:
        """Frees its blocks at once, whatever its state."""
        if sequence.state is not State.REMOVED:
            (self.waiting if sequence.state is State.WAITING else self.admitted).remove(sequence)
        for table in sequence.tables:
            self.blocks.shrink(list(table), 0)  # A step in flight still reads the table itself.
        sequence.tables, sequence.state = [], State.REMOVED

    def _needed(self, sequence: Sequence, room: int) -> int:
        return self.blocks.needed(slots + room for slots in sequence.context)
