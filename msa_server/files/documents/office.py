"""Has anydoc parse a word processor's or a presentation's file, and writes its blocks as text.

anydoc drops a few things that change what a text says, such as raised digits and hidden runs. Each format's own
reader first rewrites those in the file.
"""

import re
from collections.abc import Callable, Iterable
from itertools import groupby

import anydoc

from msa_core.errors import InvalidArgument
from msa_server.files.documents import text as markdown
from msa_server.files.documents.symbols import without_private_codes
from msa_server.files.opening import File

_LIST_STYLES = {"decimal": "1", "lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}
_PAGE_NUMBER = re.compile(r"\W*(?:page|p\.|seite)?\s*\d*(?:\s*(?:of|/|von)\s*\d*)?\W*", re.IGNORECASE)
_SPACES = re.compile(r" {2,}")


def convert(
    content: bytes,
    kind: "anydoc.Format",
    file: File,
    restyle: Callable[[str, anydoc.Style], str] = lambda text, _: text,
) -> str:
    try:
        document = anydoc.to_document(content, kind)
    except anydoc.ResourceLimitError as error:
        raise InvalidArgument(f"{file.name} is too large or too deeply nested to read: {error}") from None
    writer = _Writer(file, restyle, [note.id for note in document.notes])
    notes = [f"[^{number}]: {writer.blocks(note.blocks)}" for number, note in enumerate(document.notes, 1)]
    writer.unplaced_notes = dict(zip((note.id for note in document.notes), notes, strict=True))
    body = "\n\n".join(filter(None, map(writer.with_notes, document.blocks)))
    return without_private_codes("\n\n".join([body, *writer.unplaced_notes.values()]).strip())


def margins(lines: Iterable[str]) -> list[str]:
    """The lines of page headers and footers, each once, and without those that only number the page."""
    distinct = dict.fromkeys(" ".join(line.split()) for line in lines)
    return [markdown.paragraph(line) for line in distinct if not _PAGE_NUMBER.fullmatch(line)]


class _Writer:
    def __init__(self, file: File, restyle: Callable[[str, anydoc.Style], str], note_ids: list[str]) -> None:
        self.unplaced_notes: dict[str, str] = {}
        self._file = file
        self._restyle = restyle
        self._note_numbers = {id: number for number, id in enumerate(note_ids, 1)}
        self._cited: list[str] = []

    def with_notes(self, block: anydoc.Block) -> str:
        """A footnote follows the paragraph that cites it, so that they share a passage."""
        self._cited.clear()
        text = self._block(block)
        notes = [self.unplaced_notes.pop(id) for id in dict.fromkeys(self._cited) if id in self.unplaced_notes]
        return "\n\n".join([text, *notes])

    def blocks(self, blocks: Iterable[anydoc.Block]) -> str:
        return "\n\n".join(filter(None, map(self._block, blocks)))

    def _block(self, block: anydoc.Block) -> str:
        match block.kind:
            case "heading":
                return markdown.heading(block.level or 1, self._inlines(block.content))
            case "paragraph":
                return markdown.paragraph(self._inlines(block.content))
            case "list" if items := block.list:
                return self._list(items)
            case "table" if table := block.table:
                return self._table(table)
            case "block_quote":
                return "\n".join(f"> {line}" for line in self.blocks(block.blocks or ()).splitlines() if line)
            case "code_block":
                return f"```\n{block.text}\n```"
            case "math":
                return f"${block.text}$"
        return ""

    def _list(self, items: anydoc.List) -> str:
        style = _LIST_STYLES.get(items.marker)
        lines = []
        for number, item in enumerate(items.items, items.start):
            marker = item.marker_label or (markdown.list_marker(number, style) if style else "-")
            lines.append(markdown.list_item(marker, self.blocks(item.blocks)))
        return "\n".join(lines)

    def _table(self, table: anydoc.Table) -> str:
        rows: list[list[str]] = []
        own_cells = []
        for slots in table.grid:
            rows.append([])
            for slot in slots:
                if cell := slot.cell:
                    own_cells.append(self.blocks(cell.blocks))
                    rows[-1].append(own_cells[-1])
                else:
                    rows[-1].append(rows[slot.origin_row or 0][slot.origin_col or 0])
        if table.kind == "layout" or all(len(row) < 2 for row in rows):
            return "\n\n".join(filter(None, own_cells))
        return markdown.table(rows, table.header_rows)

    def _inlines(self, inlines: list[anydoc.Inline] | None) -> str:
        return _SPACES.sub(" ", self._runs(inlines)).strip()

    def _runs(self, inlines: list[anydoc.Inline] | None) -> str:
        runs = groupby(inlines or (), lambda inline: bool(inline.style and inline.style.strike))
        parts = []
        for is_struck, run in runs:
            text = "".join(map(self._inline, run))
            parts.append(markdown.struck(text) if is_struck else text)
        return "".join(parts)

    def _inline(self, inline: anydoc.Inline) -> str:
        match inline.kind:
            case "text" if style := inline.style:
                return self._restyle(inline.text or "", style)
            case "link":
                return self._runs(inline.content)
            case "image":
                self._file.notes.leave_out("pictures")
                return markdown.description(inline.alt or "")
            case "note_ref" if inline.note_id in self._note_numbers:
                self._cited.append(inline.note_id)
                return f"[^{self._note_numbers[inline.note_id]}]"
            case "line_break":
                return "\n"
            case "math":
                return f" ${inline.text}$ "
            case "checkbox":
                return f"{markdown.TICKED if inline.checked else markdown.UNTICKED} "
        return ""
