"""The words around a question and its passages, which an operator may replace."""

import re
from dataclasses import dataclass

from msa_core.errors import InvalidArgument

_PLACES = re.compile(r"\{(passages|question)\}")


@dataclass(frozen=True)
class AnswerPrompt:
    """Any other braces are text."""

    text: str = "{passages}\n\nBased on the text above, answer this question: {question}"

    def __post_init__(self) -> None:
        if sorted(_PLACES.findall(self.text)) != ["passages", "question"]:
            raise InvalidArgument("the answer prompt must have {passages} and {question}, once each")

    def filled(self, passages: str, question: str) -> str:
        return _PLACES.sub(lambda place: passages if place[1] == "passages" else question, self.text)


USUAL_PROMPT = AnswerPrompt()
