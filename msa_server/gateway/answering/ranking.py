"""Routing alone: one round's layers, combined into one ranking."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from msa_core.proto import api, node
from msa_core.routing import Hit, combine_layers, hits_of, round_of
from msa_core.runtime.tasks import all_of
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.view import View
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.text.interleave import Interleave

# Hits that each layer reports. Beyond them a passage's score is only bounded, so go well past top-k.
_DEPTH = 128
# Of each earlier turn that an adapted router reads. More of a long answer would drown the question.
_TURN_TOKENS = 48
# Against the question alone. More helps vague follow-ups, and hurts changes of subject.
_HISTORY_WEIGHT = 2 / 3


class Reading(NamedTuple):
    """One form of a question."""

    token_ids: list[int]
    weight: float = 1.0


def readings_of(view: View, question: Question) -> list[Reading]:
    """For an adapted router. A follow-up needs the last exchange and a change of subject doesn't, so both count."""
    tokenizer = view.model.tokenizer
    alone = tokenizer.ids(question.text)
    said = [id for _, text in question.history[-2:] for id in tokenizer.ids(f"{text}\n")[:_TURN_TOKENS]]
    return [Reading(alone), Reading(said + alone, _HISTORY_WEIGHT)] if said else [Reading(alone)]


async def rank_native(nodes: Dispatcher, view: View, question: Question, count: int) -> tuple[list[Hit], api.Round]:
    prompt = await view.prompt(*Interleave(view.model.tokenizer, question.flattened).begin_round())
    return await _rank(nodes, view, [prompt], [1.0], count, None)


async def rank_adapted(
    nodes: Dispatcher,
    view: View,
    readings: Sequence[Reading],
    count: int,
    urgency: node.Urgency | None,
    layers: int | None = None,
) -> tuple[list[Hit], api.Round]:
    """With the router's first so many layers. An untrained model gains nothing from memory, so it reads bare text."""
    prompts = [await view.prompt(token_ids, range(len(token_ids))) for token_ids, _ in readings]
    for prompt in prompts:
        prompt.memory.ClearField("layers")
        prompt.memory.routing_layers = layers or 0
    return await _rank(nodes, view, prompts, [weight for _, weight in readings], count, urgency)


async def _rank(
    nodes: Dispatcher,
    view: View,
    prompts: Sequence[node.Prompt],
    weights: list[float],
    count: int,
    urgency: node.Urgency | None,
) -> tuple[list[Hit], api.Round]:
    """The best `count` passages, and each layer's top-k."""
    for prompt in prompts:
        view.model.checkpoint.require_positions(prompt.first_position + len(prompt.token_ids))
    rounds = await all_of(nodes.route(prompt, max(_DEPTH, count), urgency, view.refresh) for prompt in prompts)
    by_layer = {own[0].layer: list(map(hits_of, own)) for own in zip(*(r.selections for r in rounds), strict=True)}
    tops = {layer: combine_layers(readings, view.top_k, weights) for layer, readings in by_layer.items()}
    return combine_layers([*chain(*by_layer.values())], count, weights * len(by_layer)), round_of(tops)
