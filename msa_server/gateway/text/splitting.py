"""Cuts a long document into passages."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from msa_server.gateway.text.outline import Outline
from msa_server.gateway.text.tokenizer import WINDOW_CHARACTERS, Tokenizer

# Where a passage may end, best first: before a heading, or after a paragraph, a line, a sentence, a word.
_BREAKS = [
    re.compile(p) for p in (r"\n\n(?=#{1,6} )", r"\n\s*\n", r"\n", r"[.!?](?=\s)|[\u3002\uff01\uff1f]", r"\S(?=\s)")
]
# Below this, a text is worth counting before its tokens' offsets are found.
_LIKELY_CHARACTERS_PER_TOKEN = 4
# A window's last tokens may differ from those of the whole text.
_UNSURE_TOKENS = 16


def split_pages(
    text: str, page_starts: Sequence[int], outline: Outline, limit: int, tokenizer: Tokenizer
) -> Iterator[tuple[int, int | None, str]]:
    """Each passage's start, page and text. None crosses a page, so that its page is exact."""
    edges = sorted({0, len(text), *page_starts}) if limit and text else [0, len(text)]

    def header_tokens(page_start: int, offset: int) -> int:
        header = outline.table_header(page_start + offset)
        return min(len(tokenizer.ids(header)), limit // 2) if header else 0

    for start, end in pairwise(edges):
        for passage in split(text[start:end], limit, tokenizer, partial(header_tokens, start)):
            yield start, bisect_right(page_starts, start) or None, passage
            start += len(passage)


def split(text: str, limit: int, tokenizer: Tokenizer, reserved: Callable[[int], int] = lambda _: 0) -> Iterator[str]:
    """Passages of at most `limit` tokens, or one character, that join to give `text`. 0 is no limit.

    A passage that begins at some offset leaves `reserved(offset)` of its tokens free.
    """
    if not limit or (len(text) < _LIKELY_CHARACTERS_PER_TOKEN * limit and len(tokenizer.ids(text)) <= limit):
        yield text
        return
    window = _Window(text, tokenizer)
    begin = 0
    while begin < len(text):
        room = budget = limit - reserved(begin)
        while True:
            latest = window.offset_after(begin, budget)
            end = len(text) if latest is None else _cut(text, begin, latest)
            # On its own a passage may take more tokens than it did within the document.
            excess = len(tokenizer.ids(text[begin:end])) - room
            if excess <= 0 or end == begin + 1:
                break
            if (budget := budget - excess) <= 0:
                end = begin + 1
                break
        yield text[begin:end]
        begin = end


class _Window:
    """Where tokens start, in the part of a text that is being split."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self._text = text
        self._tokenizer = tokenizer
        self._size = WINDOW_CHARACTERS
        self._starts: list[int] = []
        self._end = 0

    def offset_after(self, begin: int, tokens: int) -> int | None:
        """Where the text goes on after so many tokens from `begin`. None if it doesn't."""
        moved = False
        while True:
            index = bisect_left(self._starts, begin) + tokens
            is_last = self._end >= len(self._text)
            if index + (0 if is_last else _UNSURE_TOKENS) < len(self._starts):
                return self._starts[index]
            if is_last:
                return None
            if moved:
                self._size *= 2
            self._end = begin + self._size
            offsets = self._tokenizer.encode([self._text[begin : self._end]]).offsets
            self._starts = [begin + start for start, _ in offsets]
            moved = True


def _cut(text: str, begin: int, latest: int) -> int:
    """The best break that leaves the passage at least half full."""
    for pattern in _BREAKS:
        if ends := [match.end() for match in pattern.finditer(text, (begin + latest) // 2, latest)]:
            return ends[-1]
    return max(latest, begin + 1)
