"""Decides which sequences hold blocks and which tokens run next. No tensors and no I/O.

One rule serves prefill and decode: within a step's budget, each sequence's computed tokens catch up
with its tokens. A prompt that reads memory does that once for each stage of the layers, and between
two stages it waits for the shards while others run.

A sequence is admitted once its prompt fits, and then takes blocks as it grows. When there are none,
the one that ranks last gives up its own and waits again. The one that ranks first can always go on,
because no sequence may outgrow the whole pool.
"""

import math
from bisect import insort
from dataclasses import dataclass, field
from itertools import chain
from typing import Generic, TypeVar

from msa_core.engine.kv_cache_manager import KVCacheManager
from msa_core.engine.lobby import Lobby
from msa_core.engine.sequence import BY_PLACE, Sequence, Status, common_length
from msa_core.engine.shares import Shares
from msa_core.engine.stats import Counters
from msa_core.errors import Exhausted, InvalidArgument
from msa_core.sampling.params import Stopping

S = TypeVar("S", bound=Sequence)

_SMALLEST_STEP = 64
# A prompt is called so many steps before its turn, so that the device is busy while its decode node answers.
_CALL_AHEAD_STEPS = 2


@dataclass(frozen=True)
class SchedulerConfig:
    # What its node is, for messages.
    role: str = "decode"
    step_tokens: int = 512
    # Blocks that admission leaves free, for the running sequences to grow into.
    watermark: int = 0
    max_waiting: int = 1024
    # How long after its last step an answer gives way to prompts. By default it never does.
    decode_patience: float = -math.inf
    # So many more tokens make a small step take about half as long again.
    free_tokens: int = 4


@dataclass(eq=False, slots=True)
class Run(Generic[S]):
    """One sequence's part of a step: `count` of its tokens from `start` on."""

    sequence: S
    epoch: int
    start: int
    count: int
    # With these, all of its tokens have been through the stage.
    completes: bool
    # Guesses at the tokens after them, which the step checks.
    draft: list[int] = field(default_factory=list)

    @property
    def void(self) -> bool:
        return self.sequence.epoch != self.epoch or self.sequence.finished


@dataclass(eq=False)
class Batch(Generic[S]):
    """The runs that go through the same layers, in one forward pass."""

    layers: range
    runs: list[Run[S]]


class Scheduler(Generic[S]):
    def __init__(self, kv: KVCacheManager, config: SchedulerConfig, counters: Counters) -> None:
        self.kv = kv
        self.pool = kv.pool
        self.step_tokens = config.step_tokens
        # Both in order of place. A finished sequence that was preempted is in neither.
        self.waiting: list[S] = []
        self.admitted: list[S] = []
        self.lobby: Lobby[S] = Lobby()
        self._shares = Shares(config.free_tokens)
        self._config = config
        self._counters = counters
        self._all_layers = range(kv.config.layers)
        # A running sequence lacks blocks, so none may go to a new one.
        self._stalled = False

    def add(self, sequence: S) -> None:
        """Queues it for now or later, or refuses what could never run."""
        waiting = len(self.waiting) + len(self.lobby)
        if waiting >= self._config.max_waiting:
            raise Exhausted(f"a {self._config.role} node has {waiting} requests waiting, which is its limit", 1.0)
        size = self.pool.block_size
        needed = self.pool.blocks_for(sequence.memory_slots) * size + len(sequence.tokens) + 1
        if needed > self.pool.total * size:
            raise InvalidArgument(
                f"the prompt and its memory need up to {needed} tokens of KV cache, "
                f"and the {self._config.role} pool holds {self.pool.total * size}; raise --kv-tokens"
            )
        if sequence.parked and not sequence.finished:
            self.lobby.enter(sequence)
        else:
            self._enqueue(sequence)

    def call(self) -> list[S]:
        """The parked prompts whose turn is near."""
        queued = (s for s in chain(self.admitted, self.waiting) if not s.remote)
        prompts = (s for s in queued if s.status in (Status.PREFILLING, Status.WAITING))
        return self.lobby.call(prompts, _CALL_AHEAD_STEPS * self.step_tokens, self._shares.precedes)

    def unpark(self, sequence: S) -> None:
        if self.lobby.leave(sequence):
            self._enqueue(sequence)

    def fork(self, parent: S, child: S) -> bool:
        """For a child with the same prompt: it drops any KV that it has, and shares that of their common tokens.

        False, with nothing changed, if the parent's KV isn't in the pool or the child would have to wait.
        """
        if parent.status is not Status.DECODING or len(child.tokens) >= parent.max_length:
            return False
        if not child.table and not self.kv.has_free_row:
            return False
        common = common_length(parent.tokens[: parent.computed], child.tokens[:-1])
        if not self.kv.can_resume(parent, common):
            return False
        self._drop(child)
        child.inherit(parent)
        child.computed = common
        self.kv.fork(parent, child, child.computed)
        insort(self.admitted, child, key=BY_PLACE)
        self._begin_decoding(child)
        return True

    def remove(self, sequence: S) -> None:
        """Frees its blocks at once, whatever its status."""
        if sequence.status is not Status.REMOVED:
            self.kv.keep_for_session(sequence)
            self._drop(sequence)
            sequence.status = Status.REMOVED
            self._stalled &= bool(self.admitted)

    def rewind(self, sequence: S, keep: int, token_ids: list[int], stopping: Stopping) -> bool:
        """Keeps the first `keep` tokens after the prompt, and appends others. False if there is no room to go on."""
        output = len(sequence.tokens) - sequence.prompt.length
        if sequence.status is Status.REMOVED or not 0 <= keep <= output or not token_ids:
            raise InvalidArgument(f"can't keep {keep} of {output} tokens and append {len(token_ids)}")
        kept = sequence.prompt.length + keep
        sequence.tokens[kept:] = token_ids
        sequence.keys.truncate(kept)
        sequence.computed = min(sequence.computed, kept)
        sequence.void_steps()
        sequence.stopping = stopping
        sequence.generated = 0
        sequence.finished = len(sequence.tokens) >= sequence.max_length
        if sequence.status is Status.DECODING and self.kv.can_resume(sequence, sequence.computed):
            self.kv.rewind(sequence)
            return not sequence.finished
        if sequence.table:  # Its KV is being computed again for the old tokens, or has left the sliding window.
            self._drop(sequence)
        self._enqueue(sequence)
        return not sequence.finished

    def admit(self, preempting: bool = False) -> list[S]:
        """Gives blocks to waiting sequences, strictly in order, so that a large one isn't starved.

        With `preempting`, those that have finished or that matter less than the first in line make way for it.
        """
        if preempting and self._shares.review(chain(self.admitted, self.waiting, self.lobby)):
            self.waiting.sort(key=BY_PLACE)
            self.admitted.sort(key=BY_PLACE)
            self.lobby.reorder()
        admitted = []
        while self.waiting and not self._stalled and self._is_due(first := self.waiting[0]):
            if self.kv.admit(first, self._config.watermark if self.admitted else 0):
                self._start(self.waiting.pop(0))
                admitted.append(first)
                continue
            victims = [s for s in self._victims(first) if s.finished or _matters_less(s, first)]
            if not preempting or not victims:
                break
            self._preempt(victims[-1])
        return admitted

    def schedule(self, now: float = 0.0) -> list[Batch[S]]:
        """The next step. The engine calls `advance` for each of its runs that it launches."""
        self._stalled = False
        budget = self.step_tokens = min(self.step_tokens + 1, self._config.step_tokens)
        runs = []
        allowances = self._shares.step(self.admitted, self.waiting)
        for sequence in self._shares.light_first(self._runnable(now)):
            if not budget:
                break
            if not (count := allowances.allow(sequence, min(sequence.uncomputed, budget))):
                continue
            if sequence.status is Status.DECODING:
                if not self._grow(sequence, count):
                    continue
            elif sequence.status is not Status.PREFILLING:  # An earlier one has just preempted it.
                continue
            runs.append(Run(sequence, sequence.epoch, sequence.computed, count, count == sequence.uncomputed))
            sequence.last_scheduled = now
            budget -= count
            allowances.take(sequence.caller, count)

        batches: dict[range, Batch[S]] = {}
        for run in runs:
            if not run.void:  # A later one may have preempted it.
                layers = run.sequence.stage
                if layers not in batches:
                    batches[layers] = Batch(layers, [])
                batches[layers].runs.append(run)
        return list(batches.values())

    def speculate(self, runs: list[Run[S]], drafts: list[list[int]], budget: int) -> None:
        """Adds what it can of each draft. They get only the budget and the blocks that nobody else wants."""
        is_wanted = self.waiting and not self.waiting[0].surplus
        if is_wanted or self._stalled or self.pool.free <= self._config.watermark:
            return
        for run, draft in zip(runs, drafts, strict=True):
            draft = draft[: min(budget, run.sequence.tokens_left - 1)]
            if draft and not self._shares.is_heavy(run.sequence) and self.kv.grow(run.sequence, run.count + len(draft)):
                run.draft = draft
                budget -= len(draft)

    def shrink_steps(self, tokens: int) -> None:
        """A step of so many tokens has run out of memory. The budget halves, and then creeps back."""
        self.step_tokens = min(self.step_tokens, max(tokens // 2, _SMALLEST_STEP))

    def advance(self, run: Run[S]) -> None:
        """The run has been launched. Later steps follow it on the device, so its KV counts as computed."""
        sequence = run.sequence
        sequence.computed += run.count
        if sequence.halts_ahead:
            if len(sequence.halts_ahead) == len(sequence.halts):
                self.kv.publish_lower(sequence)
            if run.completes:
                sequence.status = Status.ROUTING
            return
        self.kv.publish(sequence)
        if run.completes:
            sequence.pending += 1
            if sequence.status is Status.PREFILLING:
                self._begin_decoding(sequence)

    def sampled(self, run: Run[S], accepted: int) -> None:
        """The sequence now has the run's token, and so many more from its draft."""
        sequence = run.sequence
        sequence.pending -= 1
        sequence.computed += accepted
        self.kv.publish(sequence)
        if sequence.finished:
            sequence.void_steps()

    def take_memory(self, sequence: S, layer: int, slots: int, kv: object) -> None:
        """The pooled K/V of a layer's selection, for one that is routing."""
        self._require_reserved(sequence, layer, slots)
        self.kv.fill(sequence, layer, kv, slots)

    def resume(self, sequence: S) -> None:
        """It has the memory that it was waiting for."""
        sequence.status = Status.PREFILLING
        self._begin_stage(sequence, sequence.halts_ahead.pop(0), sequence.cached)

    def arrived(self, sequence: S, memory_slots: list[int], with_token: bool) -> None:
        """All its KV is here. Without a token to follow the prompt, a step computes the last one again to sample."""
        for layer, slots in zip(self._all_layers, memory_slots, strict=True):
            self._require_reserved(sequence, layer, slots)
        sequence.blocks.memory_lengths = memory_slots
        sequence.computed = len(sequence.tokens) - (not with_token)
        self.kv.publish_lower(sequence)
        self.kv.publish(sequence)
        self._begin_decoding(sequence)

    def held_tokens(self, sequence: S) -> list[int]:
        """By layer, those that it had from the cache."""
        lower = sequence.keys.lower_layers
        return [sequence.cached_lower] * lower + [sequence.cached] * (len(self._all_layers) - lower)

    def _is_due(self, sequence: S) -> bool:
        """A prompt is admitted only when a step has room for it, so that it finds what those before it cached."""
        if sequence.remote or sequence.status is Status.SWAPPED:
            return True
        ahead = (s for s in self.admitted if s.status is Status.PREFILLING and self._shares.precedes(s, sequence))
        return sum(s.uncomputed for s in ahead) < self.step_tokens

    def _start(self, sequence: S) -> None:
        insort(self.admitted, sequence, key=BY_PLACE)
        if sequence.status is Status.SWAPPED:
            sequence.status = Status.DECODING
        elif sequence.remote:
            sequence.status = Status.RECEIVING
        else:
            self._counters.overtakes += any(
                s.status is Status.PREFILLING and s.place > sequence.place for s in self.admitted
            )
            sequence.status = Status.PREFILLING
            sequence.halts_ahead = list(sequence.halts)
            self._begin_stage(sequence, 0, sequence.cached_lower)

    def _begin_stage(self, sequence: S, layer: int, computed: int) -> None:
        sequence.stage = range(layer, sequence.halts_ahead[0] if sequence.halts_ahead else len(self._all_layers))
        # Before a halt at layer 0 there is nothing to compute.
        sequence.computed = computed if sequence.stage else len(sequence.tokens)

    def _begin_decoding(self, sequence: S) -> None:
        """Its length is cut to what an empty pool holds."""
        self.kv.trim_memory(sequence)
        room = (self.pool.total - len(sequence.blocks.memory_blocks)) * self.pool.block_size
        sequence.max_length = min(sequence.max_length, room)
        sequence.status = Status.DECODING
        sequence.stage = self._all_layers
        sequence.halts_ahead = []
        sequence.halts = sequence.halts[:1]  # If it is computed again, all of its selections are known by then.

    def _runnable(self, now: float) -> list[S]:
        """Answers go before prompts unless the policy says otherwise, and among themselves by rank."""
        prompts = [s for s in self.admitted if s.status is Status.PREFILLING]
        answers = [s for s in self.admitted if s.status is Status.DECODING and not s.finished and s.tokens_left > 0]
        if not prompts:
            return answers
        patience = self._config.decode_patience
        due = [s for s in answers if s.last_scheduled + patience < now]
        return due + prompts + [s for s in answers if s.last_scheduled + patience >= now]

    def _require_reserved(self, sequence: S, layer: int, slots: int) -> None:
        reserved = sequence.memory_slots
        if not 0 <= slots <= reserved:
            raise InvalidArgument(f"layer {layer} came with {slots} slots of memory; {reserved} are reserved")

    def _grow(self, sequence: S, count: int) -> bool:
        self.kv.slide(sequence)
        while not self.kv.grow(sequence, count):
            if not (victims := self._victims(sequence)):
                # Those that rank before it will end or preempt it, and those that are prefilling will become victims.
                self._stalled = True
                return False
            self._preempt(victims[-1])
        return True

    def _victims(self, sequence: S) -> list[S]:
        """Those that may be preempted for it, the readiest last. One keeps its blocks until it has its first token."""
        if sequence.table:
            behind = self.admitted[self.admitted.index(sequence) + 1 :]
        else:
            behind = [s for s in self.admitted if s.place > sequence.place]
        unfinished = [s for s in behind if not s.finished and (s.has_output or not s.pending)]
        finished = [s for s in self.admitted if s.finished]
        return [s for s in unfinished + finished if s.status is Status.DECODING]

    def _preempt(self, sequence: S) -> None:
        """To host memory if there is room, and else to be computed again."""
        sequence.void_steps()
        if self.kv.swap_out(sequence):
            self.admitted.remove(sequence)
            sequence.status = Status.SWAPPED
            self._counters.swaps += 1
        else:
            self._drop(sequence)
            self._counters.recomputes += 1
        self._enqueue(sequence)

    def _drop(self, sequence: S) -> None:
        """Takes it out of the queues, and frees its KV."""
        for queue in (self.waiting, self.admitted):
            if sequence in queue:
                queue.remove(sequence)
        self.lobby.leave(sequence)
        self.kv.free(sequence)
        sequence.void_steps()
        sequence.status = Status.WAITING

    def _enqueue(self, sequence: S) -> None:
        self.lobby.leave(sequence)
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        if not sequence.finished:
            insort(self.waiting, sequence, key=BY_PLACE)


def _matters_less(sequence: Sequence, other: Sequence) -> bool:
    return (sequence.surplus, sequence.priority) > (other.surplus, other.priority)
