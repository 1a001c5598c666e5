"""Routing alone: the first round's layers, combined into one ranking."""

from itertools import chain, cycle

from msa_core.proto import api, node
from msa_core.routing import Hit, combine_layers, hits_of, round_of
from msa_core.tasks import all_of
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.view import View
from msa_server.gateway.text.interleave import Interleave

# Hits that each layer reports. Beyond them a passage's score is only bounded, so go well past top-k.
_DEPTH = 128
# Of each earlier turn that an adapted router reads. More of a long answer would drown the question.
_TURN_TOKENS = 48
# Against the question alone. More helps vague follow-ups, and hurts changes of subject.
_HISTORY_WEIGHT = 2 / 3


async def rank(
    view: View, question: Question, count: int, urgency: node.Urgency | None = None
) -> tuple[list[Hit], api.Round]:
    """The best `count` passages, and each layer's top-k."""
    if not view.routable:
        return [], api.Round()
    context, prompts = view.context, await _prompts(view, question)
    for prompt in prompts:
        context.checkpoint.require_positions(prompt.first_position + len(prompt.token_ids))
    rounds = await all_of(context.nodes.route(prompt, max(_DEPTH, count), urgency, view.refresh) for prompt in prompts)
    weights = (1.0, _HISTORY_WEIGHT)
    by_layer = {own[0].layer: list(map(hits_of, own)) for own in zip(*(r.selections for r in rounds), strict=True)}
    tops = {layer: combine_layers(readings, view.top_k, weights) for layer, readings in by_layer.items()}
    return combine_layers([*chain(*by_layer.values())], count, cycle(weights[: len(rounds)])), round_of(tops)


async def _prompts(view: View, question: Question) -> list[node.Prompt]:
    tokenizer = view.context.tokenizer
    if view.context.checkpoint.native:
        return [await view.prompt(*Interleave(tokenizer, question.flattened).begin_round())]
    # An untrained model gains nothing from memory while it routes, so it reads the bare question.
    queries = [tokenizer.ids(question.text)]
    if question.history:
        # A follow-up needs the last exchange and a change of subject doesn't, so both readings count.
        said = (tokenizer.ids(f"{text}\n")[:_TURN_TOKENS] for _, text in question.history[-2:])
        queries.append([*chain(*said), *queries[0]])
    prompts = [await view.prompt(token_ids, range(len(token_ids))) for token_ids in queries]
    for prompt in prompts:
        prompt.memory.ClearField("layers")
    return prompts
