"""Passages that are turns of a conversation. A turn often means nothing without the one that it replies to."""

from collections.abc import Collection, Mapping

from msa_server.gateway.ranking import Scores
from msa_server.gateway.text.memories import speaker_and_words
from msa_server.gateway.text.templates import Passage
from msa_server.gateway.text.words import words_of

_LEAST_SHARE = 0.8
_MOST_SPEAKERS = 6
# What a turn gains of the score of the turn before it and of the one after, and if the question names its speaker.
_EARLIER_WEIGHT = 0.7
_LATER_WEIGHT = 0.4
_SPEAKER_BONUS = 0.4
_CONTEXT_CHARACTERS = 200
# Of a turn's logit, the share that comes from reading it after the turn before.
CONTEXT_SHARE = 0.7


def is_dialogue(passages: Collection[Passage]) -> bool:
    """True if nearly all begin as "Ann: " does, with a few speakers who each come back."""
    speakers = list(filter(None, map(_speaker_of, passages)))
    is_a_cast = 2 <= len(set(speakers)) <= min(_MOST_SPEAKERS, len(speakers) // 2)
    return is_a_cast and len(speakers) >= _LEAST_SHARE * len(passages)


def spread(scores: Scores) -> Scores:
    """Passages are numbered as they were written, so a turn's neighbours have the numbers next to its own."""
    positive = {number: score for number, score in scores.items() if score > 0}
    gained = dict(scores)
    for number, score in positive.items():
        for neighbour, weight in ((number + 1, _EARLIER_WEIGHT), (number - 1, _LATER_WEIGHT)):
            gained[neighbour] = max(0, gained.get(neighbour, 0)) + weight * score
    return gained


def with_speakers(scores: Scores, turns: Mapping[int, Passage], question: str) -> Scores:
    """Those of `turns` only."""
    asked = set(words_of(question.casefold()))
    named = {number for number, turn in turns.items() if asked.intersection(words_of(_speaker_of(turn).casefold()))}
    return {number: scores[number] + _SPEAKER_BONUS * (number in named) for number in turns}


def in_context(turn: Passage, earlier: Passage) -> str:
    return f"{earlier.text[-_CONTEXT_CHARACTERS:]}\n{turn.text}"


def _speaker_of(passage: Passage) -> str:
    return speaker_and_words(passage.text)[0]
