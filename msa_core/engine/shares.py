"""Keeps a caller with many requests from crowding out one with few. No tensors and no I/O.

While the callers in an engine have about as many sequences each, nothing here applies. One that has several times
as many as another is heavy: its surplus is admitted last and preempted first, and in a step it gets only what a
light caller takes, and the tokens that a step carries almost for free.
"""

from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import TypeVar

from msa_core.engine.sequence import Sequence, Status
from msa_core.runtime.fairness import CROWD

S = TypeVar("S", bound=Sequence)

# A light caller that has left may be between two rounds, and would come back in the middle of a long step.
_REMEMBERED_STEPS = 32
# A prompt may need a forward pass of its own. So while light callers take little, a heavy one's prompts run
# only once in so many steps, with the allowance of them all.
_PROMPT_PERIOD = 4


class Shares:
    def __init__(self, free_tokens: int) -> None:
        self._heavy: set[int] = set()
        self._free_tokens = free_tokens
        self._surplus: set[Sequence] = set()
        self._steps = 0
        # The step at which there last were several callers, and the fewest sequences that one had.
        self._last_shared = (-_REMEMBERED_STEPS, 0)

    def review(self, sequences: Iterable[Sequence]) -> bool:
        """Marks each caller's surplus, among all that the engine has. True if any sequence's place has changed."""
        live = [sequence for sequence in sequences if not sequence.finished]
        counts = Counter(map(attrgetter("caller"), live))
        share = min(counts.values(), default=0)
        if len(counts) > 1:
            self._last_shared = (self._steps, share)
        elif self._steps - self._last_shared[0] < _REMEMBERED_STEPS:
            share = min(share, self._last_shared[1])
        self._heavy = {caller for caller, count in counts.items() if count > CROWD * share}
        surplus = set()
        for caller in self._heavy:
            own = sorted((sequence for sequence in live if sequence.caller == caller), key=attrgetter("rank"))
            surplus.update(own[share:])
        changed = surplus ^ self._surplus
        for sequence in changed:
            sequence.surplus = sequence in surplus
        self._surplus = surplus
        return bool(changed)

    def is_heavy(self, sequence: Sequence) -> bool:
        return sequence.caller in self._heavy

    def precedes(self, sequence: Sequence, other: Sequence) -> bool:
        """True if its prompt is computed before the other's."""
        return (self.is_heavy(sequence), sequence.place) <= (self.is_heavy(other), other.place)

    def light_first(self, sequences: list[S]) -> list[S]:
        return sorted(sequences, key=self.is_heavy) if self._heavy else sequences

    def step(self, admitted: list[S], waiting: list[S]) -> "Allowances":
        """If light callers only wait for what heavy ones hold, holding those back would prolong the wait."""
        self._steps += 1
        is_in_the_way = self._heavy and all(map(self.is_heavy, admitted)) and not all(map(self.is_heavy, waiting))
        held_back = set() if is_in_the_way else self._heavy
        return Allowances(held_back, self._free_tokens, runs_prompts=self._steps % _PROMPT_PERIOD == 0)


class Allowances:
    """What each caller may take of one step. Light callers take theirs first."""

    def __init__(self, heavy: set[int], free_tokens: int, runs_prompts: bool) -> None:
        self._runs_prompts = runs_prompts
        self._heavy = heavy
        self._free_tokens = free_tokens
        self._taken: Counter[int] = Counter()
        self._most_of_light = 0

    def allow(self, sequence: Sequence, wanted: int) -> int:
        if sequence.caller not in self._heavy:
            return wanted
        allowance = self._most_of_light + self._free_tokens
        if sequence.status is Status.PREFILLING and 0 < self._most_of_light <= self._free_tokens:
            allowance *= _PROMPT_PERIOD if self._runs_prompts else 0
        return max(0, min(wanted, allowance - self._taken[sequence.caller]))

    def take(self, caller: int, tokens: int) -> None:
        if self._heavy:
            self._taken[caller] += tokens
            if caller not in self._heavy:
                self._most_of_light = max(self._most_of_light, self._taken[caller])
