"""The segments that a shard has applied, and an index from a passage's number to its place in them.

All that is kept for each passage is in arrays, so ten million cost the garbage collector nothing.
"""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy
from torch import Tensor

from memory_node.search.changes import Addition
from memory_node.search.terms import TermTable
from memory_node.storage.placement import PooledKV
from memory_node.storage.stored import Stored


class Part:
    """A segment that has been applied."""

    def __init__(self, stored: Stored, pooled: PooledKV | None, removed: numpy.ndarray) -> None:
        segment = stored.segment
        self.stored = stored
        self.pooled = pooled
        # For each passage, the version that removed it, or NEVER.
        self.removed = removed
        self.terms = TermTable(stored.postings, segment.additions, removed) if stored.postings else None
        # Where each passage begins among the chunks, and among the terms. The last entry is the end.
        self.starts = _edges(segment.chunks)
        self.term_starts = _edges(stored.postings.lengths if stored.postings else [])


class Stay(NamedTuple):
    """A passage on this shard, from one version until another. It has several if it moved away and back."""

    part: Part
    # Among its part's passages.
    place: int

    @property
    def addition(self) -> Addition:
        return self.part.stored.segment.additions[self.place]

    @property
    def removed(self) -> int:
        return int(self.part.removed[self.place])

    @property
    def chunks(self) -> slice:
        return slice(*self.part.starts[self.place : self.place + 2].tolist())

    def tensors(self) -> dict[str, Tensor]:
        """Its keys, and then its pooled K/V or its terms."""
        segment = self.part.stored.segment
        pooled = {"keys": segment.keys, "kv": segment.kv}
        own = {name: tensor[:, self.chunks] for name, tensor in pooled.items() if tensor is not None}
        if segment.terms is not None:
            own["terms"] = segment.terms[slice(*self.part.term_starts[self.place : self.place + 2].tolist())]
        return own


class _Run(NamedTuple):
    # In order.
    numbers: numpy.ndarray
    # int32 [passages, 2]: its part's id, and its place there.
    homes: numpy.ndarray


class StayIndex:
    """A few sorted runs, each at least twice as long as the next, so that an entry is seldom copied."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []
        # By id. The entries of a part that has gone stay in their run until it is next merged.
        self._parts: dict[int, Part] = {}
        self._ids = count()

    def add(self, part: Part) -> None:
        numbers = numpy.asarray(part.stored.segment.additions)[:, 0]
        if not len(numbers):
            return
        id = next(self._ids)
        self._parts[id] = part
        homes = numpy.stack([numpy.full(len(numbers), id), numpy.arange(len(numbers))], 1).astype(numpy.int32)
        kept = list(self._runs)
        merging = [_Run(numbers, homes)]
        while kept and len(kept[-1].numbers) < 2 * sum(len(run.numbers) for run in merging):
            merging.insert(0, kept.pop())
        self._runs = [*kept, self._merged(merging)]

    def discard(self, parts: Sequence[Part]) -> None:
        gone = set(parts)
        self._parts = {id: part for id, part in self._parts.items() if part not in gone}

    def find(self, numbers: Iterable[int]) -> dict[int, list[Stay]]:
        """The stays of those that have any."""
        wanted = numpy.array(list(set(numbers)), numpy.int64)
        found: dict[int, list[Stay]] = {}
        for run in self._runs:
            firsts = run.numbers.searchsorted(wanted)
            ends = run.numbers.searchsorted(wanted, "right")
            has = firsts < ends
            for number, first, end in zip(wanted[has].tolist(), firsts[has].tolist(), ends[has].tolist(), strict=True):
                for id, place in run.homes[first:end].tolist():
                    if id in self._parts:
                        found.setdefault(number, []).append(Stay(self._parts[id], place))
        return found

    def _merged(self, runs: list[_Run]) -> _Run:
        numbers, homes = map(numpy.concatenate, zip(*runs, strict=True))
        live = numpy.flatnonzero(numpy.isin(homes[:, 0], list(self._parts)))
        order = live[numbers[live].argsort(kind="stable")]
        return _Run(numbers[order], homes[order])


def _edges(sizes: "numpy.ndarray | list[int]") -> numpy.ndarray:
    return numpy.concatenate([[0], numpy.cumsum(sizes, dtype=numpy.int64)])
