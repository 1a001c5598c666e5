"""Routing alone: one round's layers, combined into one ranking."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msa_core.routing import Hit, Selections, combine_layers
from msa_core.runtime.tasks import all_of
from msa_server.gateway.answering.view import View
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.requests import Prompt, Urgency

# Hits that each layer reports. Beyond them a passage's score is only bounded, so go well past top-k.
_DEPTH = 128


@dataclass
class Found:
    hits: list[Hit] = field(default_factory=list)
    rounds: list[Selections] = field(default_factory=list)
    # The first round's ranking, before any reranking.
    routed: list[Hit] = field(default_factory=list)
    # The largest share of the question that a passage has. Without reranking, 1 if there is any passage.
    relevance: float = 0.0


async def rank(
    nodes: Dispatcher, view: View, prompts: Sequence[Prompt], weights: list[float], count: int, urgency: Urgency
) -> tuple[list[Hit], Selections]:
    """The best `count` passages by their weighted scores for all the prompts, and each layer's top-k."""
    for prompt in prompts:
        view.model.checkpoint.require_positions(prompt.end_position)
    by_prompt = await all_of(nodes.route(prompt, max(_DEPTH, count), urgency) for prompt in prompts)
    by_layer = {layer: [selections[layer] for selections in by_prompt] for layer in by_prompt[0]}
    tops = {layer: combine_layers(rankings, view.routing.top_k, weights) for layer, rankings in by_layer.items()}
    all_rankings = [ranking for rankings in by_layer.values() for ranking in rankings]
    return combine_layers(all_rankings, count, weights * len(by_layer)), tops
