"""Turns printed pages' lines into headings, paragraphs, columns and tables."""

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

from msa_server.files.documents import text as markdown
from msa_server.files.documents.lines import Line
from msa_server.files.documents.ruled_tables import with_ruled_tables
from msa_server.files.documents.running_heads import without_running_heads

_Span: TypeAlias = tuple[float, float]

_LIST_MARKER = re.compile(r"[•·◦▪●*\u2013-]|\(?\w{1,3}[.)]|\d+(\.\d+)+\.?")
_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
_UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
# These begin compounds far more often than they are a word's first syllable.
_COMPOUND_HEADS = frozenset(
    """
    two three four five six seven eight nine twenty thirty forty fifty sixty half well self non high low long short
    full cross first second third
    """.split()  # noqa: SIM905
)
_HEADING_CHARACTERS = 120
_HEADING_SIZE = 1.15
# A shorter line ends where its writer ended it, unless the next goes on in lower case.
_FULL_LINE_CHARACTERS = 50
# In ems: the most from one row's baseline to the next, and the most within a cell whose text is wrapped.
_ROW_PITCH = 3.0
_WRAP_PITCH = 1.35


def texts_of(pages: list[list[Line]]) -> list[str]:
    sizes: Counter[float] = Counter()
    for line in (line for lines in pages for line in lines):
        sizes[line.size] += len(line.text)
    body_size = sizes.most_common(1)[0][0] if sizes else 1
    pages = without_running_heads(pages, body_size)
    writer = _Writer(pages, body_size)
    return ["\n\n".join(filter(None, writer.blocks(lines))) for lines in pages]


class _Writer:
    def __init__(self, pages: list[list[Line]], body_size: float) -> None:
        lines = [line for page in pages for line in page]
        self._body_size = body_size
        self._heading_sizes = sorted({line.size for line in lines if self._is_large(line)}, reverse=True)
        # The document's words, without those that a line's end may have cut.
        self._words = {word for line in lines for word in _WORD.findall(line.text.lower())[1:-1]}

    def blocks(self, lines: list[Line]) -> Iterator[str]:
        lines = [_with_marker_joined(line) for line in with_ruled_tables(lines)]
        prose: list[Line] = []
        start = 0
        while start < len(lines):
            run, columns = _aligned(lines, start)
            start += len(run)
            if run[0].rows:
                yield from self._paragraphs(prose)
                yield markdown.table([[self._unwrapped(cell) for cell in row] for row in run[0].rows])
                prose = []
            elif not _are_columns(run, columns):
                prose += run
            elif _is_prose(run, columns):
                prose += _column_by_column(run, columns)
            else:
                yield from self._paragraphs(prose)
                yield self._table(run, columns)
                prose = []
        yield from self._paragraphs(prose)

    def _paragraphs(self, lines: list[Line]) -> Iterator[str]:
        pitches = [(above.baseline - below.baseline) / below.size for above, below in pairwise(lines)]
        usual_pitch = statistics.median_low([pitch for pitch in pitches if 0.9 < pitch < 2.6] or [1.2])
        paragraph = lines[:1]
        for line, pitch in zip(lines[1:], pitches, strict=True):
            last = paragraph[-1]
            looks_alike = abs(line.size - last.size) < 0.05 * line.size and line.is_bold == last.is_bold
            is_next = 0 < pitch <= 1.25 * usual_pitch
            # A sentence may go on at the head of the next column.
            goes_on = pitch < 0 and line.text[0].islower() and last.text[-1] not in ".!?"
            if not (looks_alike and (is_next or goes_on)):
                yield self._paragraph(paragraph)
                paragraph = []
            paragraph.append(line)
        if paragraph:
            yield self._paragraph(paragraph)

    def _paragraph(self, lines: list[Line]) -> str:
        text = self._unwrapped([line.text for line in lines])
        first = lines[0]
        if len(text) <= _HEADING_CHARACTERS and _WORD.search(text):
            if first.size in self._heading_sizes:
                return markdown.heading(self._heading_sizes.index(first.size) + 1, text)
            if first.is_bold and len(lines) == 1 and first.size >= self._body_size and text[-1] not in ".,:;":
                return markdown.heading(len(self._heading_sizes) + 1, text)
        return markdown.paragraph(text)

    def _is_large(self, line: Line) -> bool:
        return line.size >= _HEADING_SIZE * self._body_size

    def _table(self, lines: list[Line], columns: list[_Span]) -> str:
        rows: list[list[list[str]]] = []
        for above, line in pairwise([lines[0], *lines]):
            cells = _cells(line, columns)
            is_close = above.baseline - line.baseline <= _WRAP_PITCH * line.size
            # The rest of wrapped cells: it leaves the first column empty, or goes on in lower case with cells to spare.
            goes_on = not cells[0] or (cells[0][0].islower() and not all(cells) and not line.text[-1].isdigit())
            if not (rows and is_close and goes_on and not any(cell[:1].isdigit() for cell in cells)):
                rows.append([[] for _ in columns])
            for held, cell in zip(rows[-1], cells, strict=True):
                held += [cell] if cell else []
        return markdown.table([[self._unwrapped(cell) for cell in row] for row in rows])

    def _unwrapped(self, texts: Sequence[str]) -> str:
        pieces = list(texts[:1])
        for above, below in pairwise(texts):
            if above.endswith("-") and above[-2:-1].isalnum():
                if self._is_split_word(above, below):
                    pieces[-1] = pieces[-1].removesuffix("-")
            elif _LIST_MARKER.fullmatch(below.split()[0]):
                pieces.append("\n")
            elif not (_UNSPACED.match(above[-1]) and _UNSPACED.match(below)):
                pieces.append(" " if below[0].islower() or len(above) >= _FULL_LINE_CHARACTERS else "\n")
            pieces.append(below)
        return "".join(pieces)

    def _is_split_word(self, above: str, below: str) -> bool:
        """False for a compound such as "two-stroke", as far as the rest of the document tells."""
        heads = _WORD.findall(above.split()[-1].lower())
        tail = _WORD.match(below.lower())
        if not heads or not tail or not below[0].islower() or above[-2].isdigit():
            return False
        head = heads[-1]
        if head + tail[0] in self._words:
            return True
        if f"{head}-{tail[0]}" in self._words or "-" in head + tail[0] or head in _COMPOUND_HEADS:
            return False
        return not (head in self._words and tail[0] in self._words)


def _with_marker_joined(line: Line) -> Line:
    """The gap after a list's bullet or number doesn't make two columns."""
    if len(line.fragments) != 2 or not _LIST_MARKER.fullmatch(line.fragments[0].text):
        return line
    marker, item = line.fragments
    return (
        line if item.text[0].isdigit() else replace(line, fragments=[item._replace(text=line.text, left=marker.left)])
    )


def _aligned(lines: list[Line], start: int) -> tuple[list[Line], list[_Span]]:
    """The lines from `start` that leave the same gutters free, and the columns between those."""
    columns = _merged([], lines[start])
    end = start + 1
    while len(columns) > 1 and end < len(lines):
        line = lines[end]
        pitch = (lines[end - 1].baseline - line.baseline) / line.size
        # A line of one fragment belongs only if it follows as closely as wrapped text does.
        is_near = 0 < pitch <= (_ROW_PITCH if len(line.fragments) > 1 else _WRAP_PITCH)
        wider = _merged(columns, line)
        if line.rows or not is_near or len(wider) < max(len(columns), len(line.fragments)):
            break
        columns = wider
        end += 1
    return lines[start:end], columns


def _are_columns(lines: list[Line], columns: list[_Span]) -> bool:
    """The parts of a formula also line up, but only for a line or two, and with most places empty."""
    wide = sum(len(line.fragments) > 1 for line in lines)
    filled = sum(len(line.fragments) for line in lines) / (len(lines) * len(columns))
    return len(columns) > 1 and (wide > 2 or (wide == 2 and filled >= 0.7))


def _merged(columns: list[_Span], line: Line) -> list[_Span]:
    merged: list[_Span] = []
    for left, right in sorted([*columns, *((each.left, each.right) for each in line.fragments)]):
        if merged and left <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(right, merged[-1][1]))
        else:
            merged.append((left, right))
    return merged


def _cells(line: Line, columns: list[_Span]) -> list[str]:
    return [" ".join(each.text for each in line.fragments if left <= each.left <= right) for left, right in columns]


def _is_prose(lines: list[Line], columns: list[_Span]) -> bool:
    """True if each column's lines are several words long, and mostly carry on a sentence."""
    for column in zip(*(_cells(line, columns) for line in lines), strict=True):
        texts = [text for text in column if text]
        words = sum(len(text.split()) + len(_UNSPACED.findall(text)) / 2 for text in texts)
        carried = sum(not text[0].isupper() and not text[0].isdigit() for text in texts[1:])
        if words < 3.5 * len(texts) or carried < 0.4 * (len(texts) - 1):
            return False
    return True


def _column_by_column(lines: list[Line], columns: list[_Span]) -> list[Line]:
    """If the file didn't draw them line by line across the page, its own order is the better one."""
    single = [replace(line, fragments=[fragment]) for line in lines for fragment in line.fragments]
    if any(line.is_gathered for line in lines):
        return sorted(single, key=lambda line: line.fragments[0].order)
    return sorted(single, key=lambda line: sum(left <= line.fragments[0].left for left, _ in columns))
