"""What a pass over the keys finds for one query."""

import math
from typing import NamedTuple, Self

import numpy

from msa_core.routing import Hit


class Candidates(NamedTuple):
    """Passages, and bounds that their scores don't exceed. One that the query can't see has -inf."""

    numbers: numpy.ndarray
    bounds: numpy.ndarray

    def merged(self, other: Self, depth: int) -> Self:
        """The highest of both, in order."""
        numbers, bounds = map(numpy.concatenate, zip(self, other, strict=True))
        order = numpy.argsort(-bounds)[:depth]
        return type(self)(numbers[order], bounds[order])


NO_CANDIDATES = Candidates(numpy.empty(0, numpy.int64), numpy.empty(0, numpy.float32))


class Findings(NamedTuple):
    # The best of the passages whose exact scores are known.
    hits: list[Hit]
    # Those whose scores are still to be read from the stored keys, highest bound first.
    candidates: Candidates = NO_CANDIDATES
    # No passage that the pass left out scores higher.
    cutoff: float = -math.inf

    def merged(self, candidates: Candidates, depth: int) -> Self:
        """With the `depth` highest candidates from other tiles."""
        kept = self.candidates.merged(candidates, depth)
        cutoff = float(kept.bounds[-1]) if len(kept.bounds) == depth else -math.inf
        return type(self)(self.hits, kept, max(self.cutoff, cutoff))
