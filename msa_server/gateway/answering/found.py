"""What a search finds."""

from dataclasses import dataclass, field

from msa_core.routing import Hit, Selections


@dataclass
class Found:
    hits: list[Hit] = field(default_factory=list)
    rounds: list[Selections] = field(default_factory=list)
    # The first round's ranking, before any reranking.
    routed: list[Hit] = field(default_factory=list)
    # With reranking: the chance that the bank holds an answer.
    relevance: float | None = None
    # With reranking: the reranker's own scores, by number.
    logits: dict[int, float] = field(default_factory=dict)
    # The number of a memory that leads only because it revises the best match.
    revision: int | None = None
