"""What a search finds."""

from dataclasses import dataclass, field
from typing import NamedTuple

from msa_core.routing import Hit, Selections


class Candidate(NamedTuple):
    """One passage's ranks, from 1. It has 0 at a stage that didn't see it."""

    number: int
    routed_rank: int
    second_rank: int
    reranked_rank: int
    logit: float | None
    rank: int


@dataclass
class Found:
    hits: list[Hit] = field(default_factory=list)
    rounds: list[Selections] = field(default_factory=list)
    # The first round's ranking, before any reranking.
    routed: list[Hit] = field(default_factory=list)
    # With reranking: the chance that the bank holds an answer.
    relevance: float | None = None
    # Adapted only, by number: the router's scores in each round, and the reranker's own.
    router_scores: list[dict[int, float]] = field(default_factory=list)
    logits: dict[int, float] = field(default_factory=dict)
    # The number of a memory that leads only because it revises the best match.
    revision: int | None = None

    def candidates(self) -> list[Candidate]:
        """One for each of the hits."""
        first, second, *_ = map(_ranks, [*self.router_scores, {}, {}])
        reranked = _ranks(self.logits)
        return [
            Candidate(n, first.get(n, 0), second.get(n, 0), reranked.get(n, 0), self.logits.get(n), rank)
            for rank, (n, _) in enumerate(self.hits, 1)
        ]


def _ranks(scores: dict[int, float]) -> dict[int, int]:
    return {number: rank for rank, number in enumerate(sorted(scores, key=lambda n: (-scores[n], n)), 1)}
