"""Guesses a request's next tokens by finding its last few earlier in its text. No tensors.

An answer that quotes its passage goes on as the passage does.
"""

from collections.abc import Iterable, Sequence

_LONGEST_DRAFT = 12
# How often a guess is right, by how many tokens matched before it, until a request shows otherwise.
_FIRST_ODDS = (0.15, 0.3, 0.5, 0.7, 0.8, 0.9)
_LEARNING_RATE = 0.15


class Lookup:
    """One request's tokens. It scores its own guess at every token, sent or not, so it knows when to resume."""

    def __init__(self, prompt: Sequence[int], prediction: Sequence[int] = ()) -> None:
        if prediction:  # The prompt's end comes again, so that the first match leads into the prediction.
            prompt = [*prompt, *prediction, *prompt[-len(_FIRST_ODDS) :]]
        # A character for each token, for the speed of `rfind`.
        self._text = "".join(map(chr, prompt))
        self._prompt_tokens = len(self._text)
        self._odds = list(_FIRST_ODDS)
        self._find()

    def rewrite(self, keep: int, token_ids: Iterable[int]) -> None:
        self._text = self._text[: self._prompt_tokens + keep] + "".join(map(chr, token_ids))
        self._find()

    def append(self, token: int) -> None:
        right = self._matched and self._text[self._next] == chr(token)
        self._text += chr(token)
        if self._matched:
            self._odds[self._matched - 1] += _LEARNING_RATE * (right - self._odds[self._matched - 1])
        if right and self._matched == len(self._odds):
            self._next += 1
        else:
            self._find()

    def draft(self, least_odds: float) -> list[int]:
        """As long as the chance that all of it is right stays above `least_odds`."""
        draft, odds = list[int](), 1.0
        for character in self._text[self._next : self._next + _LONGEST_DRAFT] if self._matched else "":
            odds *= self._odds[min(self._matched + len(draft), len(self._odds)) - 1]
            if odds <= least_odds:
                break
            draft.append(ord(character))
        return draft

    def _find(self) -> None:
        """The latest of the longest matches, and where the text goes on after it."""
        text, self._matched, self._next = self._text, 0, len(self._text)
        for length in range(1, len(self._odds) + 1):
            if (start := text.rfind(text[-length:], 0, min(self._next, len(text) - 1))) < 0:
                break
            self._matched, self._next = length, start + length
