"""Records from a table with commas, semicolons, tabs or bars between its cells."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TextIO

from msa_core.errors import InvalidArgument
from msa_server.files.decoding import TOO_LONG, bounded_lines, open_text
from msa_server.files.opening import File
from msa_server.files.rows.grid import Row, records_of
from msa_server.files.rows.record import Record, field_name

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 50
# Excel's way to name the delimiter, in the first line.
_DECLARATION = re.compile(r'"?sep=(.)"?\s*')


def read_csv(file: File) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 27))
    with open_text(file) as text:
        lines = _lines(text, file)
        sample = list(islice(lines, _SAMPLE_LINES))
        if sample and (declared := _DECLARATION.fullmatch(sample[0])):
            delimiter = declared[1]
            sample[0] = "\n"
        else:
            delimiter = _delimiter(sample, file)
        yield from records_of(_rows(chain(sample, lines), delimiter), file)


def _lines(text: TextIO, file: File) -> Iterator[str]:
    for number, line in enumerate(bounded_lines(text, file), 1):
        if line is None:  # Its quotes may be open, so the lines after it can't be told from rows.
            raise InvalidArgument(f"{file.name}, line {number}: {TOO_LONG}")
        yield line


def _delimiter(sample: list[str], file: File) -> str:
    """The one that sets the text column's name apart, or else that gives the most rows one width."""
    main = field_name(file.reading.text_column)
    usual = "," if file.kind == ".csv" else "\t"

    def fitness(delimiter: str) -> tuple[bool, int, bool, int]:
        rows = [row.cells for row in _rows(sample, delimiter) if row.cells]
        names_text = any(len(cells) > 1 and main in map(field_name, cells) for cells in rows)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        width, count = widths.most_common(1)[0] if widths else (1, 0)
        # Decimal commas and prose may give every row one width by chance, while the rarer delimiters never do.
        return names_text, count if 2 * count >= len(rows) else 0, bool(count) and delimiter != ",", width

    if any(field_name(line.strip().strip('"')) == main for line in sample[:1]):
        return usual
    best = max(_DELIMITERS, key=fitness)
    return best if any(fitness(best)[:2]) else usual


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """A row whose quotes aren't CSV's is read again with its quotes as text, and costs no other row."""
    source = iter(lines)
    # The lines of the row in hand, and those that were put back after a row that failed.
    taken: list[str] = []
    put_back: deque[str] = deque()

    def take() -> str | None:
        line = put_back.popleft() if put_back else next(source, None)
        if line is not None:
            taken.append(line)
        return line

    number = 1
    while True:
        try:
            for cells in csv.reader(iter(take, None), delimiter=delimiter, strict=True, skipinitialspace=True):
                yield Row(number, cells)
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            line, *later = taken
            put_back.extendleft(reversed(later))
            taken.clear()
        cells = line.rstrip("\n").split(delimiter)
        # Tab-separated files often have no quoting at all. Elsewhere, a lone quote means a cell that was cut off.
        if delimiter == "\t" or all(cell.count('"') % 2 == 0 for cell in cells):
            yield Row(number, cells)
        else:
            yield Row(number, [], fault="a quoted cell doesn't end as it should")
        number += 1
