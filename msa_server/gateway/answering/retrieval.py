"""Finds an adapted bank's passages. The router only proposes them: they are reranked, and the best leads to more."""

import re
from collections.abc import Sequence
from dataclasses import replace

from msa_core.routing import Hit, Selections, best
from msa_server.gateway.answering.found import Found
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.reranking import Reranker
from msa_server.gateway.answering.view import View
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.results import Retrieved
from msa_server.gateway.ranking import Scores, dialogue, fusion, recency
from msa_server.gateway.ranking.links import Links, promoted
from msa_server.gateway.ranking.relevance import Signs, relevance
from msa_server.gateway.text.follow_ups import whole_question
from msa_server.gateway.text.names import names_in
from msa_server.gateway.text.templates import Passage
from msa_server.gateway.text.terms import stems_of, terms_of
from msa_server.gateway.text.words import sentences_of, words_of

# A longer question is searched by its end, which is where people ask.
_QUESTION_CHARACTERS = 1000
# So many of the router's best are reranked.
_CANDIDATES = 20
# In a dialogue: the turns that are looked at, those that are reranked, and those that are read again in context.
_TURNS_SEEN = 48
_TURNS_RERANKED = 16
_TURNS_IN_CONTEXT = 8
# In the second round: the hits that are looked at, and the most that are reranked.
_LEADS_SEEN = 48
_LEADS_RERANKED = 4
_SENTENCES = 64
# So many of the best may revise the very best, and one that does leads by so much.
_REVISIONS_SEEN = 4
_REVISION_LEAD = 0.01
# If no passage has this share of a question, its rarest word is nowhere.
_SLIGHT_COVERAGE = 0.2
_NUMBER = re.compile(r"\b[^\W\d_]*\d\w*")


class Retriever:
    """Lives for one question."""

    def __init__(self, nodes: Dispatcher, view: View, question: Question) -> None:
        self._nodes = nodes
        self._view = view
        self._max_rounds = question.max_rounds
        self._text = whole_question(question.text[-_QUESTION_CHARACTERS:], question.conversation.history)
        # Those that have been read from the catalog.
        self._passages: dict[int, Passage] = {}
        self._reranker: Reranker | None = None

    async def retrieve(self, count: int) -> Found:
        retrieved = await self._route(self._text, self._text, max(count, fusion.DEPTH))
        routed = fusion.fuse(*retrieved)
        found = Found(_top(routed, count), [self._round_of(routed)], _top(routed, count), router_scores=[routed])
        candidates = await self._best_passages(routed, _CANDIDATES) if self._view.routing.rerank else {}
        if not candidates:
            found.hits = _top(await self._by_age(routed, recency.ROUTED_ADVANTAGE), count)
            return found

        is_dialogue = dialogue.is_dialogue(candidates.values())
        logits = await (self._rerank_turns(routed) if is_dialogue else self._rerank(candidates))
        found.logits = dict(logits)
        found.relevance = self._relevance(logits, retrieved, self._reranker_for(candidates).english)
        scores = logits if is_dialogue else fusion.with_router(logits, routed)
        if self._max_rounds > 1 and not is_dialogue and len(candidates) > 1:
            scores |= await self._follow_links(scores, found)
        scores = await self._by_age(scores, recency.RERANKED_ADVANTAGE)
        found.revision = self._revision_among(scores, logits)
        if found.revision is not None:
            scores[found.revision] = max(scores.values()) + _REVISION_LEAD
        found.hits = _top(fusion.followed_by(scores, routed), count)
        return found

    async def best_sentence(self, passage: Passage) -> str:
        """Empty if the passage has only one."""
        sentences = dict(enumerate(sentences_of(passage.text)[:_SENTENCES]))
        if len(sentences) < 2:
            return ""
        logits = await self._reranker_for({passage.number: passage}).logits(sentences)
        return sentences[_top(logits, 1)[0].number]

    async def _route(self, text: str, words: str, depth: int) -> Retrieved:
        """By the meaning of `text`, and by the terms of `words`."""
        if not self._view.bank.visible_version:
            return Retrieved([], [])
        memory = replace(self._view.memory(), top_k=depth)
        return await self._nodes.retrieve(memory, text, list(dict.fromkeys(terms_of(words))))

    async def _rerank(self, passages: dict[int, Passage]) -> Scores:
        return await self._reranker_for(passages).logits({number: own.titled for number, own in passages.items()})

    async def _rerank_turns(self, routed: Scores) -> Scores:
        """The best are read again, each after the turn before it."""
        spread = dialogue.spread(routed)
        proposed = dialogue.with_speakers(spread, await self._best_passages(spread, _TURNS_SEEN), self._text)
        turns = await self._best_passages(proposed, _TURNS_RERANKED)
        logits = await self._rerank(turns)
        leading = [hit.number for hit in _top(logits, _TURNS_IN_CONTEXT)]
        earlier = await self._read([number - 1 for number in leading])
        texts = {number + 1: dialogue.in_context(turns[number + 1], turn) for number, turn in earlier.items()}
        for number, logit in (await self._reranker_for(turns).logits(texts)).items():
            logits[number] += dialogue.CONTEXT_SHARE * (logit - logits[number])
        return logits

    async def _follow_links(self, scores: Scores, found: Found) -> Scores:
        """New scores for the passages that the best one leads to. If that takes a round, it is added to `found`."""
        [first] = _top(scores, 1)
        links = Links(self._text, self._passages[first.number])
        leads = {hit.number: self._passages[hit.number] for hit in _top(scores, len(scores))}
        if words := links.query():
            routed = fusion.fuse(*await self._route("", words, fusion.DEPTH))
            found.rounds.append(self._round_of(routed))
            found.router_scores.append(routed)
            leads |= await self._best_passages(routed, _LEADS_SEEN)
        linked = [number for number, passage in leads.items() if links.lead_to(passage)]
        unscored = [number for number in linked if number not in scores][:_LEADS_RERANKED]
        logits = await self._rerank({number: leads[number] for number in unscored})
        found.logits |= logits
        known = scores | logits
        return {number: promoted(known[number], first.score) for number in linked if number in known}

    async def _by_age(self, scores: Scores, advantage: float) -> Scores:
        half_life = self._view.scope.routing.half_life_seconds
        if not half_life:
            return scores
        return recency.preferring_recent(scores, await self._best_passages(scores, fusion.DEPTH), half_life, advantage)

    def _revision_among(self, scores: Scores, logits: Scores) -> int | None:
        """The number of a memory that comes close behind the best one, and revises it."""
        ranked = (self._passages[hit.number] for hit in _top(scores, len(scores)))
        sources = [passage for passage in ranked if not recency.is_echo(passage)][:_REVISIONS_SEEN]
        others = [each for each in sources[1:] if logits.get(each.number, 0) > recency.OFF_SUBJECT_LOGIT]
        revision = recency.revision_of(sources[0], others, self._text) if others else None
        return revision.number if revision else None

    def _relevance(self, logits: Scores, retrieved: Retrieved, english: bool) -> float:
        if not words_of(self._text):  # A reranker gives such a question any logit.
            return 0.0
        [(number, logit)] = _top(logits, 1)
        held = set(stems_of(self._passages[number].titled))
        numbers = _NUMBER.findall(self._text)
        details = set(stems_of(" ".join([*names_in(self._text, lambda word: True), *numbers])))
        coverage = min(1.0, dict(retrieved.by_terms[: fusion.DEPTH]).get(number, 0.0))
        signs = Signs(logit, coverage, len(details & held) / len(details) if details else 1.0)
        # No match at all may only mean another language.
        matches_slightly = any(hit.score < _SLIGHT_COVERAGE for hit in retrieved.by_terms[:1])
        return relevance(signs, english, misses_number=bool(numbers) and not signs.details and matches_slightly)

    def _reranker_for(self, passages: dict[int, Passage]) -> Reranker:
        texts = (passage.text for passage in passages.values())
        self._reranker = self._reranker or Reranker(self._nodes, self._view.bank, self._text, texts)
        return self._reranker

    def _round_of(self, routed: Scores) -> Selections:
        return {0: _top(routed, self._view.routing.top_k)}

    async def _best_passages(self, scores: Scores, count: int) -> dict[int, Passage]:
        return await self._read([hit.number for hit in _top(scores, count)])

    async def _read(self, numbers: Sequence[int]) -> dict[int, Passage]:
        """Those that the request may see, in the order given."""
        self._passages |= await self._view.passages([n for n in numbers if n >= 0 and n not in self._passages])
        return {number: self._passages[number] for number in numbers if number in self._passages}


def _top(scores: Scores, count: int) -> list[Hit]:
    return best([map(Hit._make, scores.items())], count)
