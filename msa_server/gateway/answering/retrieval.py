"""Finds a question's passages. An adapted router only proposes them: they are reranked, and the best leads to more."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from msa_core.proto import api, node
from msa_core.routing import Hit, best
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.ranking import Reading, rank_adapted, rank_native, readings_of
from msa_server.gateway.answering.view import View
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.text.templates import Passage
from msa_server.gateway.text.words import sentences_of

# So many of the router's best are reranked in each round.
_CANDIDATES = 64
# Of a passage's score. The rest is the reranker's.
_ROUTER_WEIGHT = 0.2
# A best passage with less of the question than this leads to a second round.
_ANSWERED = 0.8
# That round reads so much of it, after the question.
_HOP_TOKENS = 256
# Names are what it looks for, and the first router layer finds them with a fraction of the scan.
_HOP_LAYERS = 1
# What it finds ranks by its score there times this, as a share of the best passage's.
_HOP_WEIGHT = 1.2
_SENTENCES = 256


@dataclass
class Found:
    hits: list[Hit] = field(default_factory=list)
    rounds: list[api.Round] = field(default_factory=list)
    # The first round, before reranking.
    routed: list[Hit] = field(default_factory=list)
    # The largest share of the question that a passage has. Without reranking, 1 if there is any passage.
    relevance: float = 0.0


async def retrieve(
    nodes: Dispatcher, view: View, question: Question, count: int, urgency: node.Urgency | None = None
) -> Found:
    """The best `count` passages. A larger count only adds to the end."""
    if not view.routable:
        return Found(rounds=[api.Round()])
    if view.native:
        hits, routing = await rank_native(nodes, view, question, count)
        return Found(hits, [routing], hits, bool(hits))
    readings = readings_of(view, question)
    routed, routing = await rank_adapted(nodes, view, readings, max(count, _CANDIDATES), urgency)
    passages = await view.passages([hit.number for hit in routed[:_CANDIDATES]]) if view.rerank else {}
    if not passages:
        return Found(routed[:count], [routing], routed[:count], bool(routed))

    matches, coverage = await _match(nodes, view, readings, _texts(passages))
    scores = {n: _ROUTER_WEIGHT * score + (1 - _ROUTER_WEIGHT) * matches.get(n, 0) for n, score in routed}
    [first] = best([(Hit(number, scores[number]) for number in passages)], 1)
    found = Found([], [routing], routed[:count], max(coverage.values()))
    if question.max_rounds > 1 and len(passages) > 1 and 0 < coverage[first.number] < _ANSWERED:
        further, routing = await _hop(nodes, view, readings, passages, first.number, urgency)
        found.rounds.append(routing)
        for number, score in further.items():
            scores[number] = max(scores.get(number, -1), first.score * min(_HOP_WEIGHT * score, 0.99))
    found.hits = best([map(Hit._make, scores.items())], count)
    return found


async def best_sentence(nodes: Dispatcher, view: View, question: Question, passage: Passage) -> str:
    """Empty if the passage has only one, or none that matches."""
    sentences = dict(enumerate(sentences_of(passage.text)[:_SENTENCES]))
    if len(sentences) < 2:
        return ""
    scores, _ = await _match(nodes, view, readings_of(view, question), sentences)
    [(index, score)] = best([map(Hit._make, scores.items())], 1)
    return sentences[index] if score > 0 else ""


async def _hop(
    nodes: Dispatcher,
    view: View,
    readings: Sequence[Reading],
    passages: dict[int, Passage],
    first: int,
    urgency: node.Urgency | None,
) -> tuple[dict[int, float], api.Round]:
    """Routes with the question and the best passage, and scores the others for what that one leaves open."""
    model, asked = view.model, readings[0].token_ids
    room = model.checkpoint.max_positions - len(model.templates.memory_prefix) - len(asked)
    read = model.tokenizer.ids(f"\n{passages[first].titled}")[: min(_HOP_TOKENS, room)]
    routed, routing = await rank_adapted(nodes, view, [Reading(asked + read)], _CANDIDATES, urgency, _HOP_LAYERS)
    passages = passages | await view.passages([hit.number for hit in routed if hit.number not in passages])
    matches, _ = await _match(nodes, view, readings, _texts(passages), list(passages).index(first))
    del matches[first]
    return matches, routing


def _texts(passages: dict[int, Passage]) -> dict[int, str]:
    return {number: passage.titled for number, passage in passages.items()}


async def _match(
    nodes: Dispatcher, view: View, readings: Sequence[Reading], texts: dict[int, str], read: int | None = None
) -> tuple[dict[int, float], dict[int, float]]:
    """By key: the reranker's score, weighted over the readings, and the coverage of the best one."""
    model, weights = view.model, [weight for _, weight in readings]
    questions = [model.tokenizer.decode(token_ids) for token_ids, _ in readings]
    request = await asyncio.to_thread(model.templates.lexicon.request, questions, texts.values())
    request.MergeFrom(node.RerankRequest(fingerprint=view.bank.fingerprint.to_proto(), read=read))
    matches = (await nodes.rerank(request)).matches
    scores, coverage = {}, {}
    for at, key in enumerate(texts):
        scores[key] = sum(m.scores[at] * w for m, w in zip(matches, weights, strict=True)) / sum(weights)
        coverage[key] = max(m.coverage[at] for m in matches)
    return scores, coverage
