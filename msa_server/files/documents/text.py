"""A document as a reader gives it, and the Markdown that readers write."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from msa_server.files import headers

_TITLE_CHARACTERS = 300
_RAISED = str.maketrans("0123456789+-\u2212=()", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾")
_LOWERED = str.maketrans("0123456789+-\u2212=()", "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎")
_NUMERIC = re.compile(r"[0-9+\-\u2212=()]+")
# Raised only for their looks: the endings of ordinals, and marks.
_ORNAMENT = re.compile(r"st|nd|rd|th|e|er|re|ème|[^\w]+")
_FALSE_MARKUP = re.compile(r"^(?=#{1,6} |```|~~~|[-=]{3,}\s*$)", re.MULTILINE)
_PICTURE_NAME = re.compile(r".*\.(png|jpe?g|gif|svg|webp|bmp|[ew]mf)|(picture|image)\s*\d*", re.IGNORECASE)
_SAMPLE_ROWS = 20
TICKED = "☒"
UNTICKED = "☐"


@dataclass(frozen=True)
class Text:
    text: str
    title: str = ""
    markdown: bool = True
    page_starts: Sequence[int] = ()
    # Its pages are slides.
    slides: bool = False
    # Its index, if it is one of a mailbox's messages.
    index: int | None = None

    @classmethod
    def of_pages(cls, pages: Sequence[str], title: str = "", slides: bool = False) -> "Text":
        ended = [f"{page}\n\n" if page else "" for page in pages]
        starts = list(accumulate(map(len, ended[:-1]), initial=0))
        return cls("".join(ended), title, page_starts=starts, slides=slides)

    @property
    def short_title(self) -> str:
        return " ".join(self.title.split())[:_TITLE_CHARACTERS]

    def as_markdown(self) -> str:
        return self.text.strip() if self.markdown else paragraph(self.text.strip())


def paragraph(text: str) -> str:
    """Escapes only what would be taken for a heading or for code. The rest is read by a model, and not rendered."""
    return _FALSE_MARKUP.sub(r"\\", text)


def heading(level: int, text: str) -> str:
    words = " ".join(text.split())
    return f"{'#' * min(level, 6)} {words}" if words else ""


def raised(text: str) -> str:
    """Such as 10⁶, or x^n where Unicode has no such characters."""
    return text if _ORNAMENT.fullmatch(text.strip()) and not _NUMERIC.fullmatch(text) else _shifted(text, _RAISED, "^")


def lowered(text: str) -> str:
    return _shifted(text, _LOWERED, "_")


def _shifted(text: str, digits: dict[int, int], sign: str) -> str:
    core = text.strip()
    if not core:
        return text
    if _NUMERIC.fullmatch(core):
        return text.replace(core, core.translate(digits))
    return text.replace(core, f"{sign}{core}" if len(core) == 1 else f"{sign}({core})")


def struck(text: str) -> str:
    """It stays, marked, and apart from the value that has taken its place."""
    return f" ~~{text.strip()}~~ " if text.strip() else text


def description(alternative_text: str) -> str:
    """What stands in a picture's place. Programs often give only its file's name, which says nothing."""
    return " " if _PICTURE_NAME.fullmatch(alternative_text) else f" {alternative_text} "


def table(rows: Sequence[Sequence[str]], header_rows: int = 0) -> str:
    """A merged cell is given in each place that it covers. Without `header_rows`, the first row is judged."""
    rows = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    filled = [row for row in rows if any(row)]
    if not filled:
        return ""
    header_rows -= sum(not any(row) for row in rows[:header_rows])
    width = max(map(len, filled))

    # A first row that is merged across the table is its caption.
    if width > 1 and len(filled) > 1 and len(filled[0]) == width and len(set(filled[0])) == 1:
        return f"{paragraph(filled[0][0])}\n\n{table(filled[1:], max(0, header_rows - 1))}"
    if not header_rows and len(filled) > 1 and not headers.is_data(filled[0], filled[1:_SAMPLE_ROWS]):
        header_rows = 1
    if 0 < header_rows < len(filled):
        filled = [headers.joined(filled[:header_rows]), ["---"] * width, *filled[header_rows:]]
    return "\n".join(f"| {' | '.join([*row, *[''] * (width - len(row))])} |" for row in filled)


def list_marker(number: int, style: str) -> str:
    """`style` is the first number in that style: 1, a, A, i or I."""
    if style in ("a", "A") and number > 0:
        marker = chr(ord("a") + (number - 1) % 26) * min(1 + (number - 1) // 26, 8)
    elif style in ("i", "I") and 0 < number < 4000:
        marker = _roman(number)
    else:
        marker = str(number)
    return f"{marker.upper() if style.isupper() else marker}."


def _roman(number: int) -> str:
    shapes = ("", "a", "aa", "aaa", "ab", "b", "ba", "baa", "baaa", "ac")
    digits = zip(f"{number:04}", ("m??", "cdm", "xlc", "ivx"), strict=True)
    return "".join(shapes[int(digit)].translate(str.maketrans("abc", letters)) for digit, letters in digits)


def list_item(marker: str, text: str) -> str:
    return f"{marker} {text.strip()}".replace("\n\n", "\n").replace("\n", "\n  ")
