"""Records from a table with named columns, as spreadsheets save them."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from msa_core.errors import InvalidArgument, quoted
from msa_server.files.decoding import open_text
from msa_server.files.opening import File
from msa_server.files.record import MissingField, Record, field_name

_DELIMITERS = ",;\t|"
# Titles and notes may stand above the header.
_HEADER_LINES = 50
_HEADER_CHARACTERS = 1 << 16


def read_csv(file: File, main: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 27))
    with open_text(file) as text:
        skipped, delimiter, header = _find_header(text, file, main)
        rows = csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=True)
        while True:
            place = f"{file.name}, line {skipped + rows.line_num + 1}"
            try:
                row = next(rows, None)
            except csv.Error as error:
                # After a stray quote, no later row can be trusted.
                raise InvalidArgument(f"{place}: a quoted cell doesn't end as it should ({error})") from None
            if row is None:
                return
            if not any(cell.strip() for cell in row) or list(map(field_name, row)) == header:
                continue
            if any(cell.strip() for cell in row[len(header) :]):
                yield Record(
                    place,
                    fault=f"it has {len(row)} cells under {len(header)} names; quote cells that hold {delimiter!r}",
                )
            else:
                cells = dict(zip(header, (cell.strip() for cell in row), strict=False))
                yield Record(place, {name: cells.get(name) or None for name in header}, cells=True)


def _find_header(text: TextIO, file: File, main: str) -> tuple[int, str, list[str]]:
    """Reads through the first line that names the main column. Gives its number, delimiter and names."""
    first = ""
    delimiters = sorted(_DELIMITERS, key=lambda delimiter: (delimiter == "\t") != (file.kind == ".tsv"))
    for number, line in enumerate(islice(iter(lambda: text.readline(_HEADER_CHARACTERS), ""), _HEADER_LINES), 1):
        first = first or line.strip()
        splits = {
            d: list(map(field_name, next(csv.reader([line], delimiter=d, skipinitialspace=True)))) for d in delimiters
        }
        if fitting := [delimiter for delimiter, names in splits.items() if field_name(main) in names]:
            delimiter = max(fitting, key=lambda d: len(splits[d]))
            if splits[delimiter].count(field_name(main)) > 1:
                raise InvalidArgument(f'{file.name}, line {number}: two columns are named "{main}"')
            return number, delimiter, splits[delimiter]
    raise MissingField(f'{file.name} has no column named "{main}"; it begins {quoted(first)}')
