"""Turns tokens into text that can be sent at once and never has to be taken back."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Holds back a character whose bytes are split over tokens.

    `tokenizers.DecodeStream` (0.23) would do, but with byte fallback it raises "Invalid prefix" when a broken
    character follows a whole one, which a sampled answer may well have.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        # Recent tokens, of which the first `_sent` characters are out. The older ones are context:
        # some tokenizers drop the leading space of whatever they decode.
        self._window: list[int] = []
        self._context = 0
        self._sent = 0

    def feed(self, token: int) -> str:
        self._window.append(token)
        return self._take_new(self._decode(self._window))

    def feed_all(self, tokens: list[int]) -> str:
        """The same text as from feeding each, usually in one pass."""
        text = self._decode(self._window + tokens)
        if _INCOMPLETE in text:  # With byte fallback, one broken character hides the whole ones next to it.
            return "".join(map(self.feed, tokens))
        self._window += tokens
        return self._take_new(text)

    def _take_new(self, text: str) -> str:
        """`text` is the window's."""
        certain = text.rstrip(_INCOMPLETE)
        new = certain[self._sent :]
        self._sent += len(new)
        if new and certain == text:
            self._window = self._window[self._context :]
            self._context = len(self._window)
            self._sent = len(self._decode(self._window))
        return new


class StopStrings:
    """Ends the text before the first stop string, holding back whatever might become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        # The stop string that came, and what came after it in the same piece.
        self.matched = ""
        self.beyond = ""
        self.can_stop = bool(stops)
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        if not self.can_stop:
            return text
        if self.stopped:
            return ""
        text = self._held + text
        # The first to end wins, so that the result doesn't depend on where tokens break.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, start = min(found)
            self.stopped, self._held = True, ""
            self.matched, self.beyond = text[start:end], text[end:]
            return text[:start]
        earliest = max(0, len(text) - max(map(len, self._stops)))
        cut = next(
            (at for at in range(earliest, len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)),
            len(text),
        )
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class AnswerText:
    """An answer as it is written: cut at a stop string, and stripped at both ends."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.can_stop = bool(stops)
        self._stops = StopStrings(stops)
        self._started = False
        self._space = ""

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def matched(self) -> str:
        return self._stops.matched

    def feed(self, text: str) -> str:
        if not self._started:
            text = text.lstrip()
            self._started = bool(text)
        return self._hold_space(self._stops.feed(text))

    def flush(self) -> str:
        return self._hold_space(self._stops.flush())

    def _hold_space(self, text: str) -> str:
        text = self._space + text
        visible = text.rstrip()
        self._space = text[len(visible) :]
        return visible


def spell(tokens: list[int], detokenizer: Detokenizer, text: AnswerText | StopStrings) -> tuple[str, int]:
    """The tokens' new text, and how many of them count: none does after the one that completes a stop string."""
    if not text.can_stop:
        return text.feed(detokenizer.feed_all(tokens)), len(tokens)
    pieces = []
    for token in tokens:
        pieces.append(text.feed(detokenizer.feed(token)))
        if text.stopped:
            break
    return "".join(pieces), len(pieces)
