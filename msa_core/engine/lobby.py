"""Where both ends of a handoff wait without blocks, so that neither pool is held while the other node has a queue.

On the decode node a request stays here until the prefill node calls its prompt. On the prefill node the prompt stays
until it has been called, and the decode node has reserved blocks.
"""

from bisect import insort
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from msa_core.engine.sequence import BY_PLACE, Sequence

S = TypeVar("S", bound=Sequence)


class Lobby(Generic[S]):
    def __init__(self) -> None:
        self._all: set[S] = set()
        # In order of place.
        self._uncalled: list[S] = []
        # They have been called, and their places are being kept.
        self._expected: set[S] = set()

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[S]:
        return iter(self._all)

    def reorder(self) -> None:
        """After places have changed."""
        self._uncalled.sort(key=BY_PLACE)

    def enter(self, sequence: S) -> None:
        self._all.add(sequence)
        if not sequence.remote:
            insort(self._uncalled, sequence, key=BY_PLACE)

    def leave(self, sequence: S) -> bool:
        """False if it wasn't here."""
        if sequence not in self._all:
            return False
        self._all.remove(sequence)
        self._expected.discard(sequence)
        if sequence in self._uncalled:
            self._uncalled.remove(sequence)
        return True

    def pass_over(self, sequence: S) -> None:
        """Its decode node is full or slow, so others are called meanwhile."""
        self._expected.discard(sequence)

    def call(self, prompts: Iterable[S], tokens: int, precedes: Callable[[S, S], bool]) -> list[S]:
        """Those with fewer than so many tokens ahead of them: of the `prompts` being computed, or of others called."""
        called: list[S] = []
        ahead = [*prompts, *self._expected] if self._uncalled else []
        while self._uncalled:
            first = self._uncalled[0]
            if sum(other.uncomputed for other in ahead + called if precedes(other, first)) >= tokens:
                break
            called.append(self._uncalled.pop(0))
        self._expected.update(called)
        return called
