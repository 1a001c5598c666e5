"""Routing alone: the first round's layers, combined into one ranking."""

from msa_core.proto import api
from msa_core.routing import Hit, combine_layers, hits_of, round_of
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.view import View
from msa_server.gateway.text.interleave import Interleave

# Hits that each layer reports. Beyond them a passage's score is only bounded, so go well past top-k.
_DEPTH = 128


async def rank(view: View, question: Question, count: int) -> tuple[list[Hit], api.Round]:
    """The best `count` passages, and each layer's top-k."""
    if not view.routable:
        return [], api.Round()
    context = view.context
    if context.checkpoint.native:
        prompt = await view.prompt(*Interleave(context.tokenizer, question.text).begin_round())
    else:
        # An untrained model gains nothing from memory while it routes, so it reads the bare question.
        token_ids = context.tokenizer.ids(question.text)
        prompt = await view.prompt(token_ids, range(len(token_ids)))
        prompt.memory.ClearField("layers")
    context.checkpoint.require_positions(prompt.first_position + len(prompt.token_ids))
    routed = await context.nodes.route(prompt, max(_DEPTH, count))
    rankings = {selection.layer: hits_of(selection) for selection in routed.selections}
    tops = {layer: hits[: view.top_k] for layer, hits in rankings.items()}
    return combine_layers(list(rankings.values()), count), round_of(tops)
