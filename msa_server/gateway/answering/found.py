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
