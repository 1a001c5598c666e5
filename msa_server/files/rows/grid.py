"""A sheet's or a CSV file's rows of cells as records, each cell under its column's name."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

from msa_core.errors import InvalidArgument
from msa_server.files import headers
from msa_server.files.opening import File
from msa_server.files.rows.record import Record, field_name

# Titles and notes may stand above the header, within so many rows.
_LOOKAHEAD_ROWS = 50
# A second table's title takes at most so many rows.
_TITLE_ROWS = 2
_CAPTION_CHARACTERS = 1000


class Row(NamedTuple):
    # The row's or the line's, from 1.
    number: int
    # A merged cell is repeated in each place that it covers.
    cells: list[str]
    # Why it couldn't be parsed.
    fault: str = ""
    after_blank_row: bool = False
    may_have_merges: bool = False

    @property
    def width(self) -> int:
        """Its filled cells. A title that is merged across the table counts once."""
        filled = [cell for cell in self.cells if cell]
        return 1 if self.may_have_merges and len(set(filled)) == 1 else len(filled)

    @property
    def names(self) -> list[str]:
        return [field_name(cell) for cell in self.cells]


class _Table(NamedTuple):
    names: list[str]
    # The rows above the header.
    caption: str
    # Its rows have their text in a column of that name.
    has_text: bool


def records_of(rows: Iterable[Row], file: File, sheet: str = "") -> Iterator[Record]:
    where = f"{file.name}, sheet {sheet}, row" if sheet else f"{file.name}, line"
    coming = _without_blanks(rows, may_have_merges=bool(sheet))
    ahead = deque(islice(coming, _LOOKAHEAD_ROWS))
    table = None
    previous: Sequence[str] = ()
    while ahead:
        if table is None or (not table.has_text and _begins_another_table(ahead, previous)):
            table = _take_header(ahead, file, where)
            previous = ()
        else:
            row = ahead.popleft()
            previous = row.cells
            # Exports that were joined repeat their header.
            if row.cells != table.names:
                yield _record(row, table, f"{where} {row.number}", sheet)
        ahead.extend(islice(coming, _LOOKAHEAD_ROWS - len(ahead)))


def _without_blanks(rows: Iterable[Row], may_have_merges: bool) -> Iterator[Row]:
    after_blank_row = False
    for row in rows:
        cells = [cell.strip() for cell in row.cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells or row.fault:
            yield Row(row.number, cells, row.fault, after_blank_row, may_have_merges)
        after_blank_row = not cells


def _begins_another_table(ahead: deque[Row], previous: Sequence[str]) -> bool:
    """After a blank row and perhaps a title: a row of words, between two rows that have numbers or dates."""
    if not ahead[0].after_blank_row or headers.is_words(previous):
        return False
    titles = sum(1 for _ in takewhile(lambda row: row.width == 1, islice(ahead, _TITLE_ROWS)))
    if len(ahead) < titles + 2 or ahead[titles + 1].after_blank_row:
        return False
    header = ahead[titles]
    first = ahead[titles + 1]
    is_whole = header.width >= max(2, first.width)
    return is_whole and headers.is_words(header.cells) and not headers.is_words(first.cells)


def _take_header(ahead: deque[Row], file: File, where: str) -> _Table:
    """Removes the header, and the rows above it."""
    main = field_name(file.reading.text_column)
    above = [ahead.popleft() for _ in range(_header_index(list(ahead), main))]
    lines = [" ".join(dict.fromkeys(filter(None, row.cells))) for row in above]
    caption = "\n".join(lines)
    if len(caption) > _CAPTION_CHARACTERS:
        file.notes.leave_out("characters of the notes above a table", len(caption) - _CAPTION_CHARACTERS)
        caption = caption[:_CAPTION_CHARACTERS]

    header = ahead[0]
    below = [row.cells for row in islice(ahead, 1, None)]
    if header.names.count(main) > 1:
        raise InvalidArgument(f'{where} {header.number}: two columns are named "{file.reading.text_column}"')
    if main in header.names and not headers.is_data(header.cells, below):
        return _Table(ahead.popleft().cells, caption, has_text=True)
    if not below and header.width > 1 and headers.is_words(header.cells):
        file.notes.leave_out("headers with no rows under them")
        return _Table(ahead.popleft().cells, caption, has_text=False)
    if not below or header.fault or headers.is_data(header.cells, below):
        file.notes.remark("a table has no header, so its columns are numbered")
        return _Table([], caption, has_text=False)
    names = ahead.popleft().cells
    if header.may_have_merges and _has_groups(names) and len(ahead) > 1 and headers.is_words(ahead[0].cells):
        names = headers.joined([names, ahead.popleft().cells])
    return _Table(names, caption, has_text=False)


def _has_groups(names: Sequence[str]) -> bool:
    """True if a name is merged over several columns, whose own names may be in the next row."""
    return any(left and left == right for left, right in pairwise(names))


def _header_index(rows: list[Row], main: str) -> int:
    """The first row that is about as wide as the table. Narrower ones above it are titles."""
    widths = sorted(row.width for row in rows)
    usual = widths[len(widths) * 3 // 4]
    for index, row in enumerate(rows):
        if main in row.names and _are_notes(rows[:index], row):
            return index
    for index, row in enumerate(rows[1:-1], 1):
        is_wider = all(above.width < row.width for above in rows[:index])
        if row.after_blank_row and headers.is_words(row.cells) and (is_wider or _are_labelled(rows[:index])):
            return index
    return next((index for index, row in enumerate(rows) if row.width > usual / 2), 0)


def _are_labelled(rows: list[Row]) -> bool:
    """As in "Exported by:,Ann"."""
    return all(row.width == 1 or "".join(row.cells[:1]).endswith(":") for row in rows)


def _are_notes(above: list[Row], header: Row) -> bool:
    """True if these rows can't be the table's own. Otherwise a cell that says "text" is only data."""
    if not above:
        return True
    if header.width <= 1:
        return header.after_blank_row or all(" " in "".join(row.cells) for row in above)
    if _are_labelled(above):
        return True
    is_wider = all(row.width < header.width for row in above)
    is_apart = header.after_blank_row and ("id" in header.names or "title" in header.names)
    return headers.is_words(header.cells) and (is_wider or is_apart)


def _record(row: Row, table: _Table, place: str, sheet: str) -> Record:
    if row.fault:
        return Record(place, fault=row.fault)
    if table.has_text and not sheet and len(row.cells) > len(table.names):
        fault = f"it has {len(row.cells)} cells under {len(table.names)} names; quote cells that hold the separator"
        return Record(place, fault=fault)
    width = max(len(row.cells), len(table.names))
    names = [*table.names, *[""] * (width - len(table.names))]
    values = [*row.cells, *[""] * (width - len(row.cells))]
    columns = [
        (" ".join(name.split()) or f"column {number}", value or None)
        for number, (name, value) in enumerate(zip(names, values, strict=True), 1)
        if name or value
    ]
    return Record(place, columns, cells=True, caption=table.caption, sheet=sheet, row=row.number)
