"""The second round's leads: the best passage may only name the thing that another passage tells of."""

import re
from collections.abc import Iterable

from msa_server.gateway.text.names import names_in
from msa_server.gateway.text.templates import Passage
from msa_server.gateway.text.terms import stems_of

# A passage that has this share of the question's words leaves nothing open.
_ANSWERED_SHARE = 0.8
_MOST_NAMES = 32
_OPENING_CHARACTERS = 100
_READ_CHARACTERS = 4000
# As in "Mercury (planet)" and "Kelmouth, Devon".
_QUALIFIER = re.compile(r" \(.*|, .*")
# A linked passage gains so many logits, and stays this far below the one that led to it.
_BONUS = 10.0
_STEP = 0.01


class Links:
    def __init__(self, question: str, first: Passage) -> None:
        self._first = first
        self._read = first.titled[:_READ_CHARACTERS]
        self._asked = stems_of(question)
        held = stems_of(self._read)
        self._open = [stem for stem in self._asked if stem not in held]
        self._known = [_phrase(self._asked), _phrase(held)]

    def query(self) -> str:
        """The question's words that are still open, and the passage's names. Empty if there is nothing to follow."""
        names = list(dict.fromkeys(names_in(self._read)))[:_MOST_NAMES]
        is_answered = len(self._open) <= (1 - _ANSWERED_SHARE) * len(self._asked)
        return "" if is_answered or not names else " ".join([*self._open, *names])

    def lead_to(self, passage: Passage) -> bool:
        """True if it is of another document, whose subject the question or the first passage names."""
        subject = _subject_of(passage)
        is_other = passage.document_id != self._first.document_id and subject != _subject_of(self._first)
        return bool(subject) and is_other and any(_phrase(subject) in text for text in self._known)


def promoted(logit: float, first: float) -> float:
    """Its order among other linked passages stays."""
    return min(logit + _BONUS, first - _STEP * (1 + max(0, first - logit)))


def _subject_of(passage: Passage) -> list[str]:
    """The stems of its title, or of the name that it opens with."""
    opening = passage.text[:_OPENING_CHARACTERS].lstrip("# \n").removeprefix("The ")
    name = next((name for name in names_in(opening) if opening.startswith(name) and " " in name), "")
    return stems_of(_QUALIFIER.sub("", passage.title) or name)


def _phrase(stems: Iterable[str]) -> str:
    return f" {' '.join(stems)} "
