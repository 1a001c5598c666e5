"""BM25 over a shard's terms, which are the hashes of its passages' words."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy
from numpy.typing import ArrayLike

from memory_node.search.changes import Addition
from msa_core.routing import Hit, best

# How soon repeats stop counting, and how much a long passage is marked down.
_K1 = 1.2
_B = 0.75


@dataclass(frozen=True)
class TermQuery:
    terms: Sequence[int]
    version: int
    # A bit per passage number. Those past its end aren't allowed.
    allowed: bytes | None = None

    @cached_property
    def bits(self) -> numpy.ndarray | None:
        """With a zero at the end, which stands for every later number."""
        return None if self.allowed is None else numpy.frombuffer(self.allowed + b"\0", numpy.uint8)


class Counts(NamedTuple):
    """Of the passages that a query can see."""

    passages: int
    # The terms of them all.
    length: int
    # For each of the query's terms, the passages that have it.
    having: list[int]


class Postings:
    """An inverted index of one segment: for each term, the places of the passages that have it, and how often."""

    def __init__(self, terms: numpy.ndarray, lengths: numpy.ndarray) -> None:
        """`terms` are those of all passages, end to end."""
        self.lengths = lengths.copy()
        self._terms, ranks = numpy.unique(terms, return_inverse=True)
        places = numpy.repeat(numpy.arange(len(lengths)), lengths)
        pairs, repeats = numpy.unique(ranks * len(lengths) + places, return_counts=True)
        self._starts = numpy.searchsorted(pairs, numpy.arange(len(self._terms) + 1) * len(lengths))
        self._places = (pairs % len(lengths)).astype(numpy.int32)
        self._repeats = repeats.clip(max=255).astype(numpy.uint8)

    def find(self, terms: Sequence[int]) -> Iterator[tuple[int, numpy.ndarray, numpy.ndarray]]:
        """For each that it has: its index in `terms`, its places, and its repeats in each."""
        wanted = numpy.array(terms, numpy.int64)
        ranks = numpy.searchsorted(self._terms, wanted).clip(max=len(self._terms) - 1)
        for index in numpy.flatnonzero(self._terms[ranks] == wanted).tolist():
            span = slice(self._starts[ranks[index]], self._starts[ranks[index] + 1])
            yield index, self._places[span], self._repeats[span]


class TermTable:
    """A segment's postings, and the versions that see each of its passages."""

    def __init__(self, postings: Postings, additions: Sequence[Addition], removed: ArrayLike) -> None:
        """An array of `removed` is shared, so that its owner can note removals."""
        self.postings = postings
        self.numbers, self._added, _ = numpy.asarray(additions, numpy.int64).T
        self.removed = numpy.asarray(removed, numpy.int64)

    def visible(self, query: TermQuery) -> numpy.ndarray:
        visible: numpy.ndarray = (self._added <= query.version) & (query.version < self.removed)
        if query.bits is not None:
            visible &= query.bits.take(self.numbers >> 3, mode="clip") >> (self.numbers & 7) & 1 == 1
        return visible


def count(tables: Iterable[TermTable], query: TermQuery) -> Counts:
    passages = 0
    length = 0
    having = [0] * len(query.terms)
    for table in tables:
        visible = table.visible(query)
        passages += int(visible.sum())
        length += int(table.postings.lengths[visible].sum())
        for index, places, _ in table.postings.find(query.terms):
            having[index] += int(visible[places].sum())
    return Counts(passages, length, having)


def match(
    tables: Iterable[TermTable], query: TermQuery, weights: Sequence[float], mean_length: float, top_k: int
) -> list[Hit]:
    """The best of the passages that have any of the terms."""
    return best((_match(table, query, weights, mean_length, top_k) for table in tables), top_k)


def _match(table: TermTable, query: TermQuery, weights: Sequence[float], mean_length: float, top_k: int) -> list[Hit]:
    sums = numpy.zeros(len(table.numbers))
    for index, places, repeats in table.postings.find(query.terms):
        stretch = 1 - _B + _B * table.postings.lengths[places] / mean_length
        sums[places] += weights[index] * (_K1 + 1) * repeats / (repeats + _K1 * stretch)
    found = numpy.flatnonzero((sums > 0) & table.visible(query))
    numbers = table.numbers[found]
    scores = sums[found].astype(numpy.float32)  # As they are sent, so that ties fall alike on one shard and on many.
    order = numpy.lexsort((numbers, -scores))[:top_k]
    return list(map(Hit, numbers[order].tolist(), scores[order].tolist()))
