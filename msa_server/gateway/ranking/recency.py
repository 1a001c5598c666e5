"""Where time bears on a ranking: a preference for recent documents, and a memory that revises an earlier one."""

import re
from collections.abc import Mapping, Sequence

from msa_server.gateway.ranking import Scores
from msa_server.gateway.text.languages import word_set
from msa_server.gateway.text.memories import speaker_and_words
from msa_server.gateway.text.templates import Passage
from msa_server.gateway.text.terms import stems_of
from msa_server.gateway.text.words import sentences_of, words_of

# What the newest document gains over a very old one: in the reranker's logits, and in the router's scores.
RERANKED_ADVANTAGE = 4.0
ROUTED_ADVANTAGE = 0.25
# A reranker gives a text that has nothing to do with the question about -10.
OFF_SUBJECT_LOGIT = -9.0

_CHANGE = re.compile(
    r"""\b(?:now|nowadays|these\ days|any\ ?more|no\ longer|instead|actually|correction|new|moved|relocated|switched
    |changed|quit|stopped|gave\ up|left|sold|started|joined|became|postponed|rescheduled|cancell?ed|renamed|replaced
    |jetzt|nicht\ mehr|umgezogen|gezogen|maintenant|désormais|déménagé|ahora|ya\ no|mudé|adesso|agora|mudei
    |теперь|переехал\w*)\b""",
    re.IGNORECASE | re.VERBOSE,
)
_OF_THE_PAST = word_set("did was were had used before previously earlier originally first ago")
_FIRST_PERSON = word_set("i we ich wir je j nous yo me io eu я мы")
_ASSISTANT = "Assistant"
# A longer turn has a word of change, or the question's words, by chance.
_MOST_WORDS = 20


def preferring_recent(scores: Scores, passages: Mapping[int, Passage], half_life: float, advantage: float) -> Scores:
    """Ages count from the newest of `passages`. One that isn't among them, or has no time, counts as very old."""
    times = {number: passage.time for number, passage in passages.items() if passage.time is not None}
    newest = max(times.values(), default=0)
    freshness = {number: 0.5 ** ((newest - time) / half_life) for number, time in times.items()}
    return {number: score - advantage * (1 - freshness.get(number, 0)) for number, score in scores.items()}


def only_asks(memory: Passage) -> bool:
    return all(sentence.endswith(("?", "\uff1f")) for sentence in sentences_of(memory.text))


def is_echo(passage: Passage) -> bool:
    """A memory that only asks, or that the assistant said. It matches a question well, and is no source for it."""
    return passage.is_memory and (only_asks(passage) or speaker_and_words(passage.text)[0] == _ASSISTANT)


def revision_of(best: Passage, others: Sequence[Passage], question: str) -> Passage | None:
    """The latest of `others` that answers the same question anew. They must all be on its subject."""
    if not best.is_memory or _OF_THE_PAST.intersection(words_of(question.casefold())):
        return None
    revisions = [other for other in others if _order(other) > _order(best) and _revises(other, best, question)]
    return max(revisions, key=_order, default=None)


def _revises(later: Passage, earlier: Passage, question: str) -> bool:
    (speaker, said), (first_speaker, first_said) = speaker_and_words(later.text), speaker_and_words(earlier.text)
    if not later.is_memory or speaker != first_speaker or len(words_of(said)) > _MOST_WORDS:
        return False
    asked = set(stems_of(question))
    answered = asked.intersection(stems_of(first_said))
    subject = stems_of(_CHANGE.sub("", said))[:1]
    is_of_the_same = _FIRST_PERSON.intersection(words_of(said.casefold())) or {*subject} & {
        *stems_of(first_said),
        *asked,
    }
    answers_alike = answered and answered <= set(stems_of(said))
    return bool(is_of_the_same and (answers_alike or _CHANGE.search(said)))


def _order(passage: Passage) -> tuple[float, int]:
    return passage.time or 0, passage.number
