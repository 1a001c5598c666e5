"""Memory Interleave: the transcript of a native checkpoint, and what its generated text asks for.

The model writes passage numbers and `<|object_ref_end|>`; we append those passages and route again.
It writes `<End-of-Retrieve>`; we append the question and it answers. Markers and numbers are read
from generated text only, and routing spans are recorded as the transcript is built, never searched
for, so no document or question can steer the loop.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from msa_core.errors import Unsupported
from msa_server.gateway.text.streaming import Detokenizer
from msa_server.gateway.text.templates import Passage
from msa_server.gateway.text.tokenizer import Control, Piece, Tokenizer, spelled

_OPENING = "\nPlease answer the question based on the above historical document information\n\n"
_REQUEST = "\nPlease return all documents related to the question"
_END_OF_RETRIEVE = "<End-of-Retrieve>"
_ANSWER = "The answer to the question is:"
# Longer numbers can't exist, and wouldn't fit an int64.
_NUMBER = re.compile(r"\[([0-9]{1,18})\]")


class Marker(Enum):
    PASSAGES = auto()
    QUESTION = auto()
    # Only where the answer is written by forks.
    ANSWER = auto()


@dataclass(frozen=True)
class Step:
    """What generated tokens completed."""

    numbers: list[int]
    answer: str = ""
    marker: Marker | None = None


class Interleave:
    def __init__(self, tokenizer: Tokenizer, question: str) -> None:
        self._tokenizer = tokenizer
        start, end, self.passages_token = (
            _control(tokenizer, name) for name in ("<|im_start|>", "<|im_end|>", "<|object_ref_end|>")
        )
        request = f"{_OPENING}{question}{_REQUEST}"
        self._pieces: list[Piece] = [request, "\n", end, "\n", start]
        self._request_span = (0, len(request))
        self._injection_span: list[tuple[int, int]] = []
        self._question: list[Piece] = [start, f"The user's question is: {question}\n", self.passages_token]
        self.rounds = 0
        self.retrieving = True
        self.answering = False
        # The current round: its prompt, and the tokens after it.
        self._prompt_ids: list[int] = []
        self.round_ids: list[int] = []
        self._begin_generating()

    def _begin_generating(self) -> None:
        self._detokenizer = Detokenizer(self._tokenizer.decode)
        self._text = ""
        self._scanned = 0
        self._numbers: set[int] = set()

    @property
    def transcript(self) -> str:
        return self._tokenizer.decode(self._prompt_ids + self.round_ids)

    @property
    def characters(self) -> int:
        """Of the text that `begin_round` tokenises."""
        return sum(len(piece) for piece in self._pieces if isinstance(piece, str))

    @property
    def wanted(self) -> list[int]:
        """The numbers written since the last injection."""
        return sorted(self._numbers)

    @property
    def has_reached_answer(self) -> bool:
        return _ANSWER in self._text

    def begin_round(self) -> tuple[list[int], list[int]]:
        """The whole transcript tokenised afresh, and the indices of its routing tokens."""
        tokens = self._tokenizer.encode(self._pieces)
        # Only the first round routes with the newline that closes the request.
        start, end = self._request_span
        spans = [(start, end), *self._injection_span] if self.rounds else [(start, end + 1)]
        self._prompt_ids, self.round_ids = tokens.ids, []
        self.rounds += 1
        self._begin_generating()
        return tokens.ids, tokens.within(spans)

    def feed(self, token: int) -> Step:
        self.round_ids.append(token)
        new = self._detokenizer.feed(token)
        self._text += new
        numbers = []
        for match in _NUMBER.finditer(self._text, self._scanned):
            numbers.append(int(match[1]))
            self._scanned = match.end()
        self._numbers.update(numbers)

        if self.answering:
            return Step(numbers, new)
        if not self.retrieving:
            return Step(numbers, self.find_answer())
        if token == self.passages_token.id:
            return Step(numbers, marker=Marker.PASSAGES)
        return Step(numbers, marker=Marker.QUESTION if _END_OF_RETRIEVE in self._text else None)

    def find_answer(self) -> str:
        """What follows the answer's marker in the text generated since the last injection."""
        _, marker, answer = self._text.partition(_ANSWER)
        self.answering = bool(marker)
        return answer

    def stop_at_answer(self) -> None:
        """After the token that completed the answer's marker. The round's tokens then end exactly with the marker."""
        self.round_ids = self._tokenizer.through(self.round_ids, _ANSWER)
        self.answering = True
        self.retrieving = False
        self._begin_generating()

    def injection(self, passages: Iterable[Passage]) -> str:
        return "".join(f"[{passage.number}]. {passage.shown}\n" for passage in passages)

    def inject(self, injection: str) -> None:
        """Ends the round. With no passage in it, the next round routes as this one did."""
        self._pieces += self._tokenizer.pieces_of(self.round_ids)
        if injection:
            start = len(spelled(self._pieces))
            self._injection_span = [(start, start + len(injection))]
        self._pieces += [injection, self.passages_token]

    def question_ids(self) -> list[int]:
        return self._tokenizer.encode(self._question).ids

    def inject_question(self, question_ids: list[int]) -> None:
        """The round goes on, on the same cache, and markers mean nothing from here."""
        self.round_ids += question_ids
        self.retrieving = False
        self._begin_generating()


def _control(tokenizer: Tokenizer, name: str) -> Control:
    if name not in tokenizer.controls:
        raise Unsupported(f"the tokenizer of this MSA checkpoint has no {name}")
    return tokenizer.controls[name]
