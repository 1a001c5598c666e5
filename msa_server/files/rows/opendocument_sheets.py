"""Records from the visible sheets of an OpenDocument workbook, which stores each value as it is shown."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from lxml import etree

from msa_core.errors import InvalidArgument
from msa_server.files.notes import Notes
from msa_server.files.opening import File
from msa_server.files.package import Element, Package, attribute, text_of
from msa_server.files.rows.grid import Row, records_of
from msa_server.files.rows.merging import Area, MergedCells
from msa_server.files.rows.record import Record

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_MOST_COLUMNS = 16_384
# A row may say that it repeats, so a tiny file could hold any number of cells.
_MOST_REPEATED_CELLS = 1_000_000


def read(file: File) -> Iterator[Record]:
    package = Package(file)
    file.notes.leave_out("pictures", sum(name.startswith("Pictures/") for name in package.names))
    file.notes.leave_out("charts", sum(name.endswith("/content.xml") for name in package.names))
    for sheet, rows in groupby(_rows(package, file), itemgetter(0)):
        yield from records_of((row for _, row in rows), file, sheet)


def _rows(package: Package, file: File) -> Iterator[tuple[str, Row]]:
    """Each after its sheet's name. The file is streamed, since it may hold millions of cells."""
    hidden_styles = set()
    sheet = None
    tags = ("{*}table-properties", f"{_TABLE}table", f"{_TABLE}table-column", f"{_TABLE}table-row")
    with package.open("content.xml") as markup:
        for event, element in etree.iterparse(markup, ("start", "end"), tag=tags, resolve_entities=False):
            match event, etree.QName(element).localname:
                case "end", "table-properties" if attribute(element, "display") == "false":
                    hidden_styles.add(attribute(element.getparent(), "name"))
                case "start", "table" if attribute(element, "style-name") in hidden_styles:
                    file.notes.leave_out("hidden sheets")
                    sheet = None
                case "start", "table":
                    sheet = _Sheet(attribute(element, "name", "Sheet"), file)
                case "end", "table-column" if sheet:
                    sheet.add_columns(element)
                case "end", "table-row":
                    if sheet:
                        yield from ((sheet.name, row) for row in sheet.rows(element))
                    element.clear()
                    file.show_progress()


class _Sheet:
    def __init__(self, name: str, file: File) -> None:
        self.name = name
        self._file = file
        self._merged = MergedCells()
        self._column_is_hidden: list[bool] = []
        self._number = 1
        self._repeated_cells = 0

    def add_columns(self, columns: Element) -> None:
        count = min(_count(columns, "columns-repeated"), _MOST_COLUMNS - len(self._column_is_hidden))
        self._column_is_hidden += [_is_hidden(columns)] * count

    def rows(self, row: Element) -> Iterator[Row]:
        cells = self._cells(row)
        first = self._number
        self._number += _count(row, "rows-repeated")
        self._merged.fill(first, cells)
        if not any(cells):
            yield Row(first, [])
        elif _is_hidden(row):
            self._file.notes.leave_out("hidden or filtered rows", self._number - first)
        else:
            self._repeated_cells += len(cells) * (self._number - first - 1)
            if self._repeated_cells > _MOST_REPEATED_CELLS:
                raise InvalidArgument(f"{self._file.name} repeats more than {_MOST_REPEATED_CELLS:,} cells")
            yield from (Row(number, cells) for number in range(first, self._number))

    def _cells(self, row: Element) -> list[str]:
        cells: list[str] = []
        column = 0
        for cell in row:
            count = min(_count(cell, "columns-repeated"), _MOST_COLUMNS - column)
            text = _cell_text(cell, self._file.notes) if len(cell) else ""
            if text and any(self._column_is_hidden[column : column + 1]):
                self._file.notes.leave_out("cells of hidden columns")
            elif text:
                cells += [""] * (column - len(cells)) + [text] * count
                rows = range(self._number, self._number + _count(cell, "rows-spanned"))
                columns = range(column, min(column + _count(cell, "columns-spanned"), _MOST_COLUMNS))
                if len(rows) > 1 or len(columns) > 1:
                    self._merged.add(Area(rows, columns))
            column += count
        return cells


def _cell_text(cell: Element, notes: Notes) -> str:
    notes.leave_out("comments", len(cell.findall("{*}annotation")))
    for gap in cell.iter("{*}s", "{*}tab", "{*}line-break"):
        gap.text = " "
    return "\n".join(map(text_of, cell.findall("{*}p")))


def _count(element: Element, what: str) -> int:
    return max(1, int(element.get(f"{_TABLE}number-{what}", 1)))


def _is_hidden(element: Element) -> bool:
    return element.get(f"{_TABLE}visibility", "visible") != "visible"
