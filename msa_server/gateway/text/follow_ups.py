"""Gives a follow-up what it refers to, so that it can be searched for alone. Any other question stays as it is."""

import re
from collections.abc import Sequence
from itertools import pairwise

from msa_server.gateway.text.conversation import Turn
from msa_server.gateway.text.languages import ENGLISH, word_set
from msa_server.gateway.text.names import names_in
from msa_server.gateway.text.terms import stem_of, stems_of
from msa_server.gateway.text.words import words_of

_POINTERS = word_set(
    """he she it they him her them his hers its their theirs this these those former latter else same
    er sie ihn ihm ihr ihre sein seine dort danach davor damit il elle ils elles lui cela ça ensuite él ella ellos
    ellas eso esto allí después lei esso ele ela isso он она оно они его её ее их ему ей им нём нем ней него неё это
    этого этом там потом 他 她 它 那 这 彼"""
)
# These point only from a question's end. Elsewhere they are parts of its own grammar.
_LAST_POINTERS = word_set("that there then one ones too next afterwards")
_OPENING = re.compile(r"\W*(?:(?:and|but|so|or|und|et|y|\u0430|\u0438)\b\W*)?(?P<about>(?:what|how) about\b)?", re.I)
_QUESTION_WORDS = word_set("who whom whose what when where which why how is are was were do does did can")
# They ask for more of the same.
_BARE = frozenset(stems_of("tell please happen happened next else go continue explain details exactly really came"))
# A longer question that has a name has what its pronouns stand for in itself.
_SHORT_STEMS = 3
_ANSWER_WORDS = 32
_EXCHANGES = 4
_TURN_CHARACTERS = 1000


def whole_question(question: str, history: Sequence[Turn]) -> str:
    """Each earlier question is made whole in turn, so that a subject carries through several follow-ups."""
    asked = ""
    answered = ""
    spoken = [(turn.role, turn.text) for turn in history if turn.role in ("user", "assistant") and turn.text.strip()]
    for role, text in spoken[-2 * _EXCHANGES :]:
        if role == "user":
            asked = _completed(text[-_TURN_CHARACTERS:], asked, answered)
            answered = ""
        else:
            answered = " ".join(text[:_TURN_CHARACTERS].split()[:_ANSWER_WORDS])
    return _completed(question, asked, answered)


def _completed(question: str, asked: str, answered: str) -> str:
    if not asked and not answered:
        return question
    if set(stems_of(question)) <= _BARE:
        return f"{asked} {answered} {question}"
    if _swaps_a_part(question):
        return f"{_without_names(asked) if _own_names(question) else asked} {question}"
    if not _points_back(question, f"{asked} {answered}"):
        return question
    subjects = names_in(answered) + _own_names(asked) or _content_words(asked)
    return f"{question.rstrip('?!. ')}, {', '.join(dict.fromkeys(subjects))}?"


def _swaps_a_part(question: str) -> bool:
    """As "What about Lyon?" and "And in 2019?" do."""
    opening = _OPENING.match(question)
    assert opening
    rest = words_of(question[opening.end() :].casefold())
    is_fragment = len(stems_of(question)) <= _SHORT_STEMS and not (_QUESTION_WORDS | _POINTERS).intersection(rest)
    return is_fragment and any(character.isalpha() for character in opening[0])


def _points_back(question: str, earlier: str) -> bool:
    words = words_of(question.casefold())
    has_pointer = bool(_POINTERS.intersection(words)) or words[-1] in _LAST_POINTERS
    if _own_names(question):
        return has_pointer and len(stems_of(question)) <= _SHORT_STEMS
    known = set(stems_of(earlier))
    definite = [word for article, word in pairwise(words) if article in ("the", "that")]
    return has_pointer or any(stem_of(word) in known for word in definite)


def _own_names(question: str) -> list[str]:
    return names_in(question, is_ordinary=lambda word: True)


def _without_names(question: str) -> str:
    for name in _own_names(question):
        question = question.replace(name, "")
    return question


def _content_words(text: str) -> list[str]:
    return [word for word in words_of(text) if word.casefold() not in ENGLISH]
