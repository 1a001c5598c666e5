"""Finds passages with an adapted router. It only proposes them: they are reranked, and the best leads to more."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from msa_core.routing import Hit, Selections, best
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.ranking import Found, rank
from msa_server.gateway.answering.view import View
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.requests import Prompt, Urgency
from msa_server.gateway.text.templates import Passage
from msa_server.gateway.text.words import sentences_of

# The tokens of each earlier turn that the router reads. More of a long answer would drown the question.
_TURN_TOKENS = 48
# The weight of the question with its last exchange, against 1 for the question alone.
# More helps vague follow-ups, and hurts changes of subject.
_HISTORY_WEIGHT = 2 / 3
# So many of the router's best are reranked in each round.
_CANDIDATES = 64
# The router's share of a passage's score. The rest is the reranker's.
_ROUTER_WEIGHT = 0.2
# A best passage that has less of the question than this leads to a second round, the hop.
_ANSWERED = 0.8
# The hop routes with the question and so many tokens of that passage.
_HOP_TOKENS = 256
# A hop looks for names, which the first router layer finds with a fraction of the scan.
_HOP_LAYERS = 1
# A passage that the hop finds scores the best passage's score, times its own in the hop, times this.
_HOP_WEIGHT = 1.2
_SENTENCES = 256


class Query(NamedTuple):
    """One form of a question."""

    token_ids: list[int]
    weight: float = 1.0


class Retriever:
    """Lives for one question."""

    def __init__(self, nodes: Dispatcher, view: View, question: Question, urgency: Urgency) -> None:
        self._nodes = nodes
        self._view = view
        self._question = question
        self._urgency = urgency
        self._queries = _queries_of(view, question)

    async def retrieve(self, count: int) -> Found:
        if not self._view.has_router:
            return Found(rounds=[{}])
        routed, selections = await self._route(self._queries, max(count, _CANDIDATES))
        found = Found(routed[:count], [selections], routed[:count], relevance=bool(routed))
        candidates = [hit.number for hit in routed[:_CANDIDATES]]
        passages = await self._view.passages(candidates) if self._view.routing.rerank else {}
        if not passages:
            return found

        matches, coverage = await self._match(_texts(passages))
        scores = {
            hit.number: _ROUTER_WEIGHT * hit.score + (1 - _ROUTER_WEIGHT) * matches.get(hit.number, 0) for hit in routed
        }
        [first] = _best({number: scores[number] for number in passages}, 1)
        may_hop = self._question.max_rounds > 1 and len(passages) > 1
        if may_hop and 0 < coverage[first.number] < _ANSWERED:
            further, selections = await self._hop(passages, first.number)
            found.rounds.append(selections)
            for number, score in further.items():
                just_below_first = first.score * min(_HOP_WEIGHT * score, 0.99)
                scores[number] = max(scores.get(number, -1), just_below_first)
        found.hits = _best(scores, count)
        found.relevance = max(coverage.values())
        return found

    async def best_sentence(self, passage: Passage) -> str:
        """Empty if the passage has only one sentence, or none that matches."""
        sentences = dict(enumerate(sentences_of(passage.text)[:_SENTENCES]))
        if len(sentences) < 2:
            return ""
        scores, _ = await self._match(sentences)
        [(index, score)] = _best(scores, 1)
        return sentences[index] if score > 0 else ""

    async def _hop(self, passages: dict[int, Passage], first: int) -> tuple[dict[int, float], Selections]:
        """Routes with the question and the best passage, and scores the others for what that one leaves open."""
        model = self._view.model
        asked = self._queries[0].token_ids
        room = model.checkpoint.max_positions - len(model.templates.memory_prefix) - len(asked)
        read = model.tokenizer.ids(f"\n{passages[first].titled}")[: min(_HOP_TOKENS, room)]
        routed, selections = await self._route([Query(asked + read)], _CANDIDATES, _HOP_LAYERS)
        passages = passages | await self._view.passages([hit.number for hit in routed if hit.number not in passages])
        matches, _ = await self._match(_texts(passages), read=list(passages).index(first))
        del matches[first]
        return matches, selections

    async def _route(self, queries: Sequence[Query], count: int, layers: int = 0) -> tuple[list[Hit], Selections]:
        """With the router's first so many layers, or with 0 all of them."""
        prompts = [self._bare_prompt(query.token_ids, layers) for query in queries]
        weights = [query.weight for query in queries]
        return await rank(self._nodes, self._view, prompts, weights, count, self._urgency)

    def _bare_prompt(self, token_ids: list[int], layers: int) -> Prompt:
        """It routes and attends to nothing, since an untrained model gains nothing from memory."""
        prompt = self._view.prompt(token_ids, range(len(token_ids)))
        assert prompt.memory
        return replace(prompt, memory=replace(prompt.memory, layers=(), routing_layers=layers))

    async def _match(self, texts: dict[int, str], read: int | None = None) -> tuple[dict[int, float], dict[int, float]]:
        """By key: the reranker's score, weighted over the queries, and the best coverage of any query."""
        model = self._view.model
        questions = [model.tokenizer.decode(query.token_ids) for query in self._queries]
        words = await asyncio.to_thread(model.templates.lexicon.index, questions, texts.values())
        by_query = await self._nodes.rerank(self._view.bank.fingerprint, words, read)
        weights = [query.weight for query in self._queries]
        scores = {}
        coverage = {}
        for index, key in enumerate(texts):
            weighted = (matches.scores[index] * weight for matches, weight in zip(by_query, weights, strict=True))
            scores[key] = sum(weighted) / sum(weights)
            coverage[key] = max(matches.coverage[index] for matches in by_query)
        return scores, coverage


def _queries_of(view: View, question: Question) -> list[Query]:
    """A follow-up needs the last exchange and a change of subject doesn't, so both forms count."""
    tokenizer = view.model.tokenizer
    alone = tokenizer.ids(question.text)
    said = [id for turn in question.history[-2:] for id in tokenizer.ids(f"{turn.text}\n")[:_TURN_TOKENS]]
    return [Query(alone), Query(said + alone, _HISTORY_WEIGHT)] if said else [Query(alone)]


def _best(scores: dict[int, float], count: int) -> list[Hit]:
    return best([map(Hit._make, scores.items())], count)


def _texts(passages: dict[int, Passage]) -> dict[int, str]:
    return {number: passage.titled for number, passage in passages.items()}
