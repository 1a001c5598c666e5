"""Keeps a caller with many requests from crowding out one with few. No tensors and no I/O.

While the callers in an engine have about as many sequences each, nothing here applies. One that has several times
as many as another is heavy: its surplus is admitted last and preempted first, and in a step it gets only what a
light caller takes, and the tokens that a step carries almost for free.
"""

from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import TypeVar

from msa_core.engine.sequence import Sequence

S = TypeVar("S", bound=Sequence)

# A caller is heavy with more than so many times the sequences of the one that has the fewest.
_CROWD = 4


class Shares:
    def __init__(self, free_tokens: int) -> None:
        self._heavy: set[int] = set()
        self._free_tokens = free_tokens
        self._surplus: set[Sequence] = set()

    def review(self, sequences: Iterable[Sequence]) -> bool:
        """Marks each caller's surplus, among all that the engine has. True if any sequence's place has changed."""
        live = [sequence for sequence in sequences if not sequence.finished]
        counts = Counter(map(attrgetter("caller"), live))
        share = min(counts.values(), default=0)
        self._heavy = {caller for caller, count in counts.items() if count > _CROWD * share}
        surplus = set()
        for caller in self._heavy:
            own = sorted((sequence for sequence in live if sequence.caller == caller), key=attrgetter("rank"))
            surplus.update(own[share:])
        changed = surplus ^ self._surplus
        for sequence in changed:
            sequence.surplus = sequence in surplus
        self._surplus = surplus
        return bool(changed)

    def light_first(self, sequences: list[S]) -> list[S]:
        return sorted(sequences, key=lambda sequence: sequence.caller in self._heavy) if self._heavy else sequences

    def step(self) -> "Allowances":
        return Allowances(self._heavy, self._free_tokens)


class Allowances:
    """What each caller may take of one step. Light callers take theirs first."""

    def __init__(self, heavy: set[int], free_tokens: int) -> None:
        self._heavy = heavy
        self._free_tokens = free_tokens
        self._taken: Counter[int] = Counter()
        self._most_of_light = 0

    def allow(self, caller: int, wanted: int) -> int:
        if caller not in self._heavy:
            return wanted
        return min(wanted, self._most_of_light + self._free_tokens - self._taken[caller])

    def take(self, caller: int, tokens: int) -> None:
        if self._heavy:
            self._taken[caller] += tokens
            if caller not in self._heavy:
                self._most_of_light = max(self._most_of_light, self._taken[caller])
