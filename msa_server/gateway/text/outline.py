"""Where a passage stands in its document: under which headings, and within which table."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Each alternative begins a line. Front matter and code are matched only so that nothing is found within them.
_STRUCTURE = re.compile(
    r"""^(?:
        \A---[ \t]*\n(?s:.{0,4096}?)^---[ \t]*$
      | [ ]{0,3}(?P<fence>```|~~~)[^`\n]*$(?s:.*?)(?:^[ ]{0,3}(?P=fence)|\Z)
      | (?P<hashes>\#{1,6})[ \t]+(?P<heading>\S.*)
      | (?P<header>(?=.*\|).*\n(?=.*\|)(?=.*-)[-:| \t]+\r?\n)(?:(?=.*\|).*\n?)*+
      | (?P<underlined>[^\s|>*-].*)\n(?P<underline>={3,}|-{3,})[ \t]*\r?$
    )""",
    re.MULTILINE | re.VERBOSE,
)
# Both are repeated for many passages, so their size is bounded.
_HEADING_CHARACTERS = 120
_HEADER_CHARACTERS = 2000


@dataclass(frozen=True)
class Place:
    """What a passage's own text may not show."""

    # Those that it opens under, the outermost first.
    headings: Sequence[str] = ()
    # How many of them come before it. It opens with the rest.
    inherited: int = 0
    # The header of the table that it continues.
    table_header: str = ""
    sheet: str = ""
    # Its `page` is a slide's number.
    on_slide: bool = False


class _Heading(NamedTuple):
    start: int
    level: int
    text: str


class _Table(NamedTuple):
    body_start: int
    end: int
    header: str


class Outline:
    """Of a text in Markdown. That of an empty text has nothing."""

    def __init__(self, markdown: str) -> None:
        self._text = markdown
        # For each heading, it and those that it is under.
        self._paths: list[tuple[_Heading, ...]] = []
        self._tables: list[_Table] = []
        for match in _STRUCTURE.finditer(markdown):
            if match["heading"]:
                self._add_heading(match.start(), len(match["hashes"]), match["heading"].rstrip(" \t\r#"))
            elif match["underlined"]:
                self._add_heading(match.start(), 1 if "=" in match["underline"] else 2, match["underlined"].strip())
            elif match["header"] and len(match["header"]) <= _HEADER_CHARACTERS:
                self._tables.append(_Table(match.end("header"), match.end(), match["header"]))

    def table_header(self, start: int) -> str:
        """Empty unless the text at `start` is within a table's body."""
        index = bisect_right(self._tables, start, key=lambda table: table.body_start)
        return self._tables[index - 1].header if index and start < self._tables[index - 1].end else ""

    def headings(self, start: int, text: str) -> tuple[list[str], int]:
        """Those of the passage `text`, and how many of them come before it."""
        opening = start + len(text) - len(text.lstrip())
        index = bisect_right(self._paths, opening, key=lambda path: path[-1].start)
        if not index:
            return [], 0
        # A passage that opens with several headings in a row stands under the last.
        while index < len(self._paths) and self._follows_at_once(index, start, start + len(text)):
            index += 1
        path = self._paths[index - 1]
        return [heading.text for heading in path], sum(heading.start < start for heading in path)

    def _follows_at_once(self, index: int, start: int, end: int) -> bool:
        earlier = self._paths[index - 1][-1]
        later = self._paths[index][-1]
        is_within = start <= earlier.start and later.start < end
        return is_within and "\n" not in self._text[earlier.start : later.start].strip()

    def _add_heading(self, start: int, level: int, text: str) -> None:
        above = [heading for heading in self._paths[-1] if heading.level < level] if self._paths else []
        self._paths.append((*above, _Heading(start, level, text[:_HEADING_CHARACTERS])))
