"""Decides which sequences hold blocks and which tokens run next. No tensors and no I/O.

A sequence is admitted once its prompt fits, receives that prompt's KV, and then takes blocks as it
grows. When there are none, the sequence that ranks last gives up its own and waits again. The one
that ranks first can always go on, because no sequence may outgrow the whole pool.
"""

from bisect import bisect_right, insort
from dataclasses import dataclass, replace
from operator import attrgetter

from msa_core.engine.kv_cache_manager import Residency
from msa_core.engine.sequence import Sequence, State, Work, common_length
from msa_core.errors import InvalidArgument
from msa_core.sampling.params import Stopping

_BY_RANK = attrgetter("rank")


@dataclass(frozen=True)
class Limits:
    step_tokens: int = 512
    sequences: int = 256
    # Blocks that admission leaves free, for the running sequences to grow into.
    watermark: int = 0
    # Appended tokens go before single ones in a step's budget.
    prefill_first: bool = False


class Scheduler:
    def __init__(self, residency: Residency, limits: Limits) -> None:
        self.residency = residency
        self.blocks = residency.blocks
        # Both in order of rank. A finished sequence that was preempted is in neither.
        self.waiting: list[Sequence] = []
        self.admitted: list[Sequence] = []
        self._limits = limits
        # A running sequence lacks blocks, so none may go to a new one.
        self._stalled = False

    def add(self, sequence: Sequence) -> None:
        """Queues it for now or later, or refuses what could never run."""
        if self.residency.needed(sequence, tokens := len(sequence.tokens) + 1) > self.blocks.total:
            pool = self.blocks.total // len(sequence.context) * self.blocks.block_size
            raise InvalidArgument(
                f"the prompt and its memory need up to {max(sequence.context) + tokens} tokens of KV cache, "
                f"and the decode pool holds {pool}; raise --kv-tokens"
            )
        insort(self.waiting, sequence, key=_BY_RANK)

    def admit(self) -> list[Sequence]:
        """Gives blocks to waiting sequences, strictly in order, so that a large one isn't starved."""
        admitted = []
        while self.waiting and not self._stalled and self._admit_first():
            admitted.append(self.waiting.pop(0))
            insort(self.admitted, admitted[-1], key=_BY_RANK)
        return admitted

    def make_way(self) -> list[Sequence]:
        """As `admit`, and between steps: preempts those that have finished or matter less than the first in line."""
        admitted = self.admit()
        while self.waiting and not self._stalled:
            first = self.waiting[0]
            victims = [s for s in self._victims(first) if s.finished or s.priority > first.priority]
            if not victims:
                break
            self._preempt(victims[-1])
            admitted += self.admit()
        return admitted

    def received(self, sequence: Sequence, layer: int, slots: int, kv: object) -> None:
        """Takes one layer of the KV that the cache didn't have."""
        total = sequence.published[layer] * self.blocks.block_size + slots - sequence.computed
        if not sequence.keys.prompt_tokens <= total <= sequence.context[layer]:
            raise InvalidArgument(f"layer {layer} sent {total} slots of KV; {sequence.context[layer]} are reserved")
        self.residency.receive(sequence, layer, slots, kv)

    def arrived(self, sequence: Sequence) -> None:
        """All its KV is here, and its keys know its selections. Its room is cut to what an empty pool holds."""
        rooms = range(1, sequence.room + 1)
        sequence.room = bisect_right(rooms, self.blocks.total, key=lambda room: self.residency.needed(sequence, room))
        sequence.state = State.RESIDENT
        self.residency.publish(sequence)

    def schedule(self) -> list[Work]:
        """The next step: within the budget, each sequence's computed tokens catch up with its tokens."""
        batch, budget, self._stalled = list[Work](), self._limits.step_tokens, False
        running = [s for s in self.admitted if s.state is State.RESIDENT and not s.finished]
        if self._limits.prefill_first:
            running.sort(key=lambda s: len(s.tokens) - s.computed == 1)
        for s in running:
            count = min(len(s.tokens) - s.computed, budget)
            if count and s.state is State.RESIDENT and self._grow(s, count):
                tokens, last = s.tokens[s.computed : s.computed + count], s.computed + count == len(s.tokens)
                batch.append(
                    Work(s, s.rewinds, last, start=s.computed, token_ids=tokens, context=s.context, tables=s.tables)
                )
                budget -= count
        return [work for work in batch if not work.stale]  # With `prefill_first`, a later one may preempt it.

    def extend(self, batch: list[Work], drafts: list[list[int]]) -> list[Work]:
        """Adds what it can of each draft. They get only the budget and the blocks that nobody else wants."""
        extended, budget = [], self._limits.step_tokens - sum(len(work.token_ids) for work in batch)
        spare = not self.waiting and not self._stalled and self.blocks.free > self._limits.watermark
        for work, draft in zip(batch, drafts, strict=True):
            s = work.sequence
            draft = draft[: min(budget, s.tokens_left - 1)] if spare and work.samples else []
            if draft and self.residency.grow(s, len(work.token_ids) + len(draft)):
                work, budget = replace(work, draft=draft), budget - len(draft)
            extended.append(work)
        return extended

    def computed(self, work: Work, accepted: int = 0) -> None:
        """`accepted` counts the tokens of its draft that proved right, and that the sequence now has."""
        work.sequence.computed = work.start + len(work.token_ids) + accepted
        self.residency.publish(work.sequence)

    def rewind(self, sequence: Sequence, keep: int, token_ids: list[int], stopping: Stopping) -> bool:
        """Keeps the first `keep` tokens and appends others. False if there is no room to go on."""
        if sequence.state in (State.RECEIVING, State.REMOVED) or not 0 <= keep <= len(sequence.tokens) or not token_ids:
            raise InvalidArgument(f"can't keep {keep} of {len(sequence.tokens)} tokens and append {len(token_ids)}")
        sequence.tokens[keep:] = token_ids
        sequence.keys.rewrite(keep, token_ids)
        sequence.computed, sequence.writable = min(sequence.computed, keep), 0
        whole = (slots // self.blocks.block_size for slots in sequence.slots(sequence.computed))
        sequence.published = list(map(min, sequence.published, whole))
        sequence.stopping, sequence.generated, sequence.rewinds = stopping, 0, sequence.rewinds + 1
        sequence.finished = len(sequence.tokens) >= sequence.room
        if sequence.state is not State.RESIDENT:
            self._requeue(sequence)
        return not sequence.finished

    def fork(self, parent: Sequence, child: Sequence) -> bool:
        """In place of `add`, for one with the same prompt: it shares the blocks of the tokens that they have in common.

        False if the parent's KV isn't in the pool, or the child would have to wait.
        """
        if parent.state is not State.RESIDENT or len(self.admitted) >= self._limits.sequences:
            return False
        if len(child.tokens) >= parent.room:
            return False
        self.residency.share(parent, child, common_length(parent.tokens[: parent.computed], child.tokens[:-1]))
        insort(self.admitted, child, key=_BY_RANK)
        self.arrived(child)
        return True

    def remove(self, sequence: Sequence) -> None:
        """Frees its blocks at once, whatever its state."""
        for queue in (self.waiting, self.admitted):
            if sequence in queue:
                queue.remove(sequence)
        self.residency.remove(sequence)
        self._stalled &= bool(self.admitted)

    def _admit_first(self) -> bool:
        spare = self._limits.watermark if self.admitted else 0
        return len(self.admitted) < self._limits.sequences and self.residency.bring_in(self.waiting[0], spare)

    def _grow(self, sequence: Sequence, count: int) -> bool:
        while not self.residency.grow(sequence, count):
            if not (victims := self._victims(sequence)):
                # Those that rank before it will end or preempt it, and those that are arriving will become victims.
                self._stalled = True
                return False
            self._preempt(victims[-1])
        return True

    def _victims(self, sequence: Sequence) -> list[Sequence]:
        """Those that may be preempted for it, the readiest last."""
        place = self.admitted.index(sequence) + 1 if sequence in self.admitted else None
        behind = self.admitted[place:] if place else [s for s in self.admitted if s.rank > sequence.rank]
        unfinished = [s for s in behind if s.state is State.RESIDENT and not s.finished]
        return unfinished + [s for s in self.admitted if s.state is State.RESIDENT and s.finished]

    def _preempt(self, sequence: Sequence) -> None:
        self.admitted.remove(sequence)
        self.residency.preempt(sequence)
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        if not sequence.finished:
            insort(self.waiting, sequence, key=_BY_RANK)
