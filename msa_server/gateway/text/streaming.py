"""Turns tokens into text that can be sent at once and never has to be taken back."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Holds back a character whose bytes are split over tokens."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        # Recent tokens, of which the first `_sent` characters are out. The older ones are context:
        # some tokenizers drop the leading space of whatever they decode.
        self._window: list[int] = []
        self._context = 0
        self._sent = 0

    def feed(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        certain = text.rstrip(_INCOMPLETE)
        new = certain[self._sent :]
        self._sent += len(new)
        if new and certain == text:
            self._window = self._window[self._context :]
            self._context, self._sent = len(self._window), len(self._decode(self._window))
        return new


class StopStrings:
    """Ends the text before the first stop string, holding back whatever might become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        if self.stopped:
            return ""
        text = self._held + text
        # The first to end wins, so that the result doesn't depend on where tokens break.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        earliest = max(0, len(text) - max(map(len, self._stops), default=0))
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
        self._stops = StopStrings(stops)
        self._started = False
        self._space = ""

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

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
