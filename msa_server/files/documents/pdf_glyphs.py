"""Gathers the characters that PDFium finds on a page into lines. PDFium itself drops overprinted copies."""

import ctypes
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from msa_server.files.documents.lines import Fragment, Line
from msa_server.files.documents.pdf_rules import Rules
from msa_server.files.documents.symbols import without_private_codes
from msa_server.files.documents.text import lowered, raised, struck

# In ems: a gap that parts cells or columns, how far off the baseline a character is still on its line, and a space.
_WIDE_GAP = 1.2
_SAME_LINE = 0.6
_WORD_GAP = 0.15
# A table's cells are often drawn one by one, so a line may go on after so many others.
_LOOKBACK_LINES = 6
# PDFium's codes for a hyphen at a line's end, and the soft hyphen.
_HYPHENS = (0x02, 0xFFFE, 0xAD)
_TEXT_CODES = range(0x20, 0x110000)
_LIGATURES = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]")
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_LEFT_TO_RIGHT = re.compile(r"[\dA-Za-z]")
_BOLD = re.compile(rb"bold|black|heavy|CMBX", re.IGNORECASE)


class _Glyph(NamedTuple):
    # With a space first, if one comes before it.
    text: str
    order: int
    left: float
    right: float
    baseline: float
    size: float
    # In degrees.
    direction: int
    is_struck: bool


class Glyphs(NamedTuple):
    lines: list[Line]
    # The characters that aren't drawn, as a scan's layer of recognised text isn't.
    invisible: int


def lines_of(page: pypdfium2.PdfPage, rules: Rules, with_invisible: bool) -> Glyphs:
    text = page.get_textpage()
    reader = _GlyphReader(text.raw, page.get_cropbox(), rules, with_invisible)
    lines: list[Line] = []
    for glyphs in _by_line(reader.glyphs(text.count_chars())):
        line = _line(glyphs, text.raw, rules)
        line.height = _height(page, glyphs[0], line.baseline)
        earlier = next((each for each in lines[-_LOOKBACK_LINES:] if each.has_room_for(line)), None)
        if earlier:
            earlier.gather(line.fragments)
        else:
            lines.append(line)
    text.close()
    return Glyphs(lines, reader.invisible)


class _GlyphReader:
    def __init__(self, text: Any, box: tuple[float, float, float, float], rules: Rules, with_invisible: bool) -> None:
        self.invisible = 0
        self._text = text
        self._box = box
        self._rules = rules
        self._with_invisible = with_invisible

    def glyphs(self, count: int) -> Iterator[_Glyph]:
        text = self._text
        page_left, page_bottom, page_right, page_top = self._box
        x, y, box, matrix = ctypes.c_double(), ctypes.c_double(), raw.FS_RECTF(), raw.FS_MATRIX()
        space = ""
        for index in range(count):
            code = raw.FPDFText_GetUnicode(text, index)
            character = (
                "-" if code in _HYPHENS else chr(code) if code in _TEXT_CODES or code in (9, 10, 13) else "\ufffd"
            )
            if character.isspace():
                # PDFium adds a line break before a raised character too.
                space = space if character in "\r\n" else " "
                continue
            raw.FPDFText_GetCharOrigin(text, index, x, y)
            is_on_page = page_left - 1 <= x.value <= page_right and page_bottom - 1 <= y.value <= page_top
            mode = raw.FPDFTextObj_GetTextRenderMode(raw.FPDFText_GetTextObject(text, index))
            if mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
                self.invisible += 1
                if not self._with_invisible:
                    continue
            if not is_on_page:
                self.invisible += not self._with_invisible
                continue
            raw.FPDFText_GetLooseCharBox(text, index, box)
            raw.FPDFText_GetMatrix(text, index, matrix)
            angle = math.atan2(matrix.b, matrix.a)
            cos, sin = math.cos(angle), math.sin(angle)
            ends = sorted((box.left * cos + box.bottom * sin, box.right * cos + box.top * sin))
            size = abs(raw.FPDFText_GetFontSize(text, index)) * abs(matrix.d * cos - matrix.c * sin) or 1
            baseline = y.value * cos - x.value * sin
            direction = round(math.degrees(angle))
            is_struck = not direction and self._rules.strike(ends[0], ends[1], baseline, size)
            yield _Glyph(space + character, index, ends[0], ends[1], baseline, size, direction, is_struck)
            space = ""


def _by_line(glyphs: Iterator[_Glyph]) -> Iterator[list[_Glyph]]:
    line: list[_Glyph] = []
    largest = None
    for glyph in glyphs:
        # A cell that is centred beside two lines lies near both, but those two don't lie near each other.
        is_wrapped = (
            line and largest and glyph.size == line[-1].size == largest.size and not _is_beside(glyph, line[-1])
        )
        if largest and (is_wrapped or not _is_beside(glyph, largest)):
            yield line
            line = []
        if not line or (largest and glyph.size > largest.size):
            largest = glyph
        line.append(glyph)
    if line:
        yield line


def _is_beside(glyph: _Glyph, other: _Glyph) -> bool:
    is_level = abs(glyph.baseline - other.baseline) < _SAME_LINE * max(glyph.size, other.size)
    return is_level and glyph.direction == other.direction


def _line(glyphs: list[_Glyph], text: Any, rules: Rules) -> Line:
    [((size, baseline), _)] = Counter((round(each.size, 1), each.baseline) for each in glyphs).most_common(1)
    fragments = [_fragment(run, rules) for run in _runs(glyphs, rules)]
    return Line(fragments, baseline, size or 1, _is_bold(text, glyphs[0]) and _is_bold(text, glyphs[-1]))


def _runs(glyphs: list[_Glyph], rules: Rules) -> list[list[_Glyph]]:
    """From left to right, the glyphs that no wide gap or rule parts. Each run keeps the file's order."""
    runs: list[list[_Glyph]] = []
    reach = glyphs[0]
    for glyph in sorted(glyphs, key=lambda glyph: glyph.left):
        gap = glyph.left - reach.right
        is_wide = gap > _WIDE_GAP * max(glyph.size, reach.size)
        is_ruled = gap > 0 and not glyph.direction and rules.divide(reach.right, glyph.left, glyph.baseline)
        if not runs or is_wide or is_ruled:
            runs.append([])
            reach = glyph
        runs[-1].append(glyph)
        reach = glyph if glyph.right > reach.right else reach
    return [sorted(run, key=lambda glyph: glyph.order) for run in runs]


def _gap(one: _Glyph, other: _Glyph) -> float:
    """In either order, since some scripts run from right to left."""
    return max(one.left - other.right, other.left - one.right)


def _fragment(glyphs: list[_Glyph], rules: Rules) -> Fragment:
    pieces = []
    main = max(glyphs, key=lambda glyph: glyph.size)
    for (shift, is_struck), run in groupby(
        _spaced(_in_reading_order(glyphs)), lambda glyph: (_shift(glyph, main), glyph.is_struck)
    ):
        piece = "".join(glyph.text for glyph in run)
        piece = raised(piece) if shift > 0 else lowered(piece) if shift < 0 else piece
        pieces.append(struck(piece) if is_struck else piece)
    # A character beyond the basic plane comes as two halves.
    text = "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = _LIGATURES.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    text = " ".join(without_private_codes(f"{text} ").split())
    left = min(glyph.left for glyph in glyphs)
    right = max(glyph.right for glyph in glyphs)
    cell = None if main.direction else rules.cell_at((left + right) / 2, main.baseline + main.size / 2)
    return Fragment(text, left, right, glyphs[0].order, cell)


def _in_reading_order(glyphs: list[_Glyph]) -> list[_Glyph]:
    """For Hebrew and Arabic. PDFium leaves some files' letters, or their words, in the order that they lie in."""
    if 2 * sum(bool(_RIGHT_TO_LEFT.search(glyph.text)) for glyph in glyphs) <= len(glyphs):
        return glyphs
    leftward = sorted(glyphs, key=lambda glyph: -round(glyph.left + glyph.right, 2))
    words = [[leftward[0]]]
    for before, glyph in pairwise(leftward):
        later = max(before, glyph, key=lambda each: each.order)
        is_spaced = later.text[0] == " " and abs(before.order - glyph.order) == 2
        if is_spaced or _gap(before, glyph) > 2 * _WORD_GAP * glyph.size:
            words.append([])
        words[-1].append(glyph)
    ordered = []
    # Numbers and Latin words within such text still run from left to right.
    for is_latin, run in groupby(words, lambda word: any(_LEFT_TO_RIGHT.search(glyph.text) for glyph in word)):
        for word in [word[::-1] for word in run][::-1] if is_latin else run:
            ordered += [glyph._replace(text=" " * (glyph is word[0]) + glyph.text.strip()) for glyph in word]
    return ordered


def _spaced(glyphs: list[_Glyph]) -> Iterator[_Glyph]:
    """Where the size changes, PDFium's own guess at a space is poor, and the gap decides."""
    previous = glyphs[0]
    for glyph in glyphs:
        if abs(glyph.size - previous.size) > 0.1 * glyph.size:
            space = " " if _gap(previous, glyph) > _WORD_GAP * max(glyph.size, previous.size) else ""
            yield glyph._replace(text=space + glyph.text.lstrip())
        else:
            yield glyph
        previous = glyph


def _shift(glyph: _Glyph, main: _Glyph) -> int:
    """1 for a raised character, and -1 for a lowered one. Beside a drop cap, the ordinary letters are neither."""
    if not 0.45 * main.size < glyph.size < 0.9 * main.size:
        return 0
    rise = (glyph.baseline - main.baseline) / main.size
    return 1 if rise > 0.15 else -1 if rise < -0.05 else 0


def _is_bold(text: Any, glyph: _Glyph) -> bool:
    name = ctypes.create_string_buffer(128)
    raw.FPDFText_GetFontInfo(text, glyph.order, name, len(name), ctypes.c_int())
    return bool(_BOLD.search(name.value))


def _height(page: pypdfium2.PdfPage, glyph: _Glyph, baseline: float) -> float:
    left, bottom, right, top = page.get_cropbox()
    angle = math.radians(glyph.direction)
    edges = [y * math.cos(angle) - x * math.sin(angle) for x in (left, right) for y in (bottom, top)]
    return float((baseline - min(edges)) / (max(edges) - min(edges) or 1))
