"""Cuts a long document into passages."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from msa_server.gateway.text.outline import Outline
from msa_server.gateway.text.tokenizer import Tokenizer

# Where a passage may end, best first: before a heading, or after a paragraph, a line, a sentence, a word.
_BREAKS = [
    re.compile(p) for p in (r"\n\n(?=#{1,6} )", r"\n\s*\n", r"\n", r"[.!?](?=\s)|[\u3002\uff01\uff1f]", r"\S(?=\s)")
]
# Below this, a text is worth counting before its tokens' offsets are found.
_LIKELY_CHARACTERS_PER_TOKEN = 4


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


def split(text: str, limit: int, tokenizer: Tokenizer, reserved: Callable[[int], int] = lambda _: 0) -> list[str]:
    """Passages of at most `limit` tokens, or one character, that join to give `text`. 0 is no limit.

    A passage that begins at some offset leaves `reserved(offset)` of its tokens free.
    """
    if not limit or (len(text) < _LIKELY_CHARACTERS_PER_TOKEN * limit and len(tokenizer.ids(text)) <= limit):
        return [text]
    starts = [start for start, _ in tokenizer.encode([text]).offsets]
    if len(starts) <= limit:
        return [text]
    passages, begin = [], 0
    while begin < len(text):
        first = bisect_left(starts, begin)
        room = budget = limit - reserved(begin)
        while True:
            end = len(text) if first + budget >= len(starts) else _cut(text, begin, starts[first + budget])
            # On its own a passage may take more tokens than it did within the document.
            excess = len(tokenizer.ids(text[begin:end])) - room
            if excess <= 0 or end == begin + 1:
                break
            if (budget := budget - excess) <= 0:
                end = begin + 1
                break
        passages.append(text[begin:end])
        begin = end
    return passages


def _cut(text: str, begin: int, latest: int) -> int:
    """The best break that leaves the passage at least half full."""
    for pattern in _BREAKS:
        if ends := [match.end() for match in pattern.finditer(text, (begin + latest) // 2, latest)]:
            return ends[-1]
    return max(latest, begin + 1)
