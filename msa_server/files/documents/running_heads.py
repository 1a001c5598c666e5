"""Finds the headers and footers that repeat from page to page, and keeps each only where it first stands."""

import re
from collections import Counter
from collections.abc import Iterator

from msa_server.files.documents.lines import Line

# The share of a page's height, at its head and at its foot, that they lie within.
_MARGIN = 0.15
_MOST_LINES = 3
_LEAST_PAGES = 3
# In ems. The body's own first and last lines aren't set apart so far.
_LEAST_GAP = 1.8
# A page's number stands after such a word, or apart from the line's words. "Invoice 7" is no such number.
_NUMBER = re.compile(
    r"(?:\b(?:p|pg|pag\w*|página|seite|side|sida|strona|стр)\W{0,2}|第 ?|[|•·\u2013\u2014-] ?)(\d{1,5})\b"
    r"|(?:^|\|)(\d{1,5}) ?(?:$|[|•·/\u2013\u2014-]|of )",
    re.IGNORECASE,
)
_PAGE_NUMBER = re.compile(r"\W*(?:page|p\.|seite)?\s*\d+(?:\s*(?:of|/|von)\s*\d+)?\W*", re.IGNORECASE)


def without_running_heads(pages: list[list[Line]], body_size: float) -> list[list[Line]]:
    edges = [[*_edge(lines, body_size, top=True), *_edge(lines, body_size, top=False)] for lines in pages]
    counts = Counter(
        key for number, lines in enumerate(edges) for key in {key for line in lines for key in _keys(line, number)}
    )
    least = max(2, min(_LEAST_PAGES, len(pages)))
    seen: set[object] = set()
    kept = []
    for number, (lines, edge) in enumerate(zip(pages, edges, strict=True)):
        dropped = set()
        for line in edge:
            repeated = {key for key in _keys(line, number) if counts[key] >= least}
            if repeated & seen or (repeated and _PAGE_NUMBER.fullmatch(line.text)):
                dropped.add(id(line))
            seen |= repeated
        kept.append([line for line in lines if id(line) not in dropped])
    return kept


def _edge(lines: list[Line], body_size: float, top: bool) -> list[Line]:
    """The lines in one margin that a gap sets apart from the page's body."""
    inward = sorted(lines, key=lambda line: line.height, reverse=top)
    found: list[Line] = []
    for index, line in enumerate(inward[: min(_MOST_LINES, len(inward) - 1)]):
        following = inward[index + 1]
        # A short page's only text may stand in the margin, with nothing after it but the other margin's.
        has_body = not _is_in_margin(following, not top) or _PAGE_NUMBER.fullmatch(line.text)
        is_in_margin = _is_in_margin(line, top) and has_body
        is_table_row = len(line.fragments) == len(following.fragments) > 1
        if not is_in_margin or is_table_row or line.size > 1.3 * body_size:
            break
        if abs(line.baseline - following.baseline) >= _LEAST_GAP * line.size:
            found = inward[: index + 1]
    return found


def _is_in_margin(line: Line, top: bool) -> bool:
    return line.height > 1 - _MARGIN if top else line.height < _MARGIN


def _keys(line: Line, page: int) -> Iterator[tuple[object, ...]]:
    """What it would share with its copies: its height and its text, in which one number may follow the page's."""
    height = round(line.height, 2)
    text = "|".join(fragment.text for fragment in line.fragments)
    yield height, text
    for match in _NUMBER.finditer(text):
        group = match.lastindex or 0
        yield height, text[: match.start(group)], int(match[group]) - page, text[match.end(group) :]
