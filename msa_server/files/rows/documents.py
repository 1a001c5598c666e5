"""Turns one file's records into documents."""

import re
from collections.abc import Container, Mapping

from msa_core.errors import quoted
from msa_core.proto import api
from msa_server.files.opening import File
from msa_server.files.rows.record import Record, field_name

# With separators, a currency or other digits than ASCII's. Not a code such as 007.
_FORMATTED_NUMBER = re.compile(r"(?![0-9]+$)[-+]?[$€£¥]?\s?\d[\d\s.,\uff0e]*[%€]?")
_COLUMNS_NAMED = 8


class RowDocuments:
    """A row with a text column is that text. Any other row is its "column: value" lines."""

    def __init__(self, file: File, file_id: str, row_prefix: str, taken_ids: Container[str]) -> None:
        """A row of text that has no id is named by `row_prefix` and its index."""
        # False while every row has had an id of its own.
        self.has_made_ids = False
        self._file = file
        self._reading = file.reading
        self._file_id = file_id
        self._row_prefix = row_prefix
        self._taken_ids = taken_ids
        self._began_with_text = False
        self._unused: dict[str, str] = {}
        self._doubted: set[str] = set()

    def has_text(self, record: Record, index: int) -> bool:
        """In a JSON file that begins with texts, an object without one is a mistake and not another kind of row."""
        has_column = field_name(self._reading.text_column) in record.fields
        self._began_with_text |= has_column and index == 0
        is_required = bool(self._reading.text) or record.is_alone or (self._began_with_text and not record.cells)
        return has_column or is_required

    def document(self, record: Record, index: int) -> tuple[api.Document, dict[str, object]]:
        """With its own metadata."""
        reading = self._reading
        given_id = record.required(reading.id) if reading.id else None
        if self.has_text(record, index):
            text = record.required(reading.text_column)
            id = given_id or record.text("id") or self._numbered(record, index)
            title = record.text(reading.title)
            self._note_unused(record)
        else:
            text = record.as_lines()
            id = given_id or self._keyed(record, index)
            title = record.caption
        metadata = record.metadata(reading.metadata_columns)
        self._doubt_numbers(record, metadata)
        return api.Document(id=id, text=text, title=title, sheet=record.sheet), metadata

    def finish(self) -> None:
        if names := list(self._unused.values()):
            listed = ", ".join(map(quoted, names[:_COLUMNS_NAMED])) + (", …" if len(names) > _COLUMNS_NAMED else "")
            self._file.notes.remark(f"only the text column is stored, and not {listed}; --metadata-column keeps others")

    def _numbered(self, record: Record, index: int) -> str:
        self.has_made_ids = True
        if record.sheet:
            return f"{self._file_id}#{record.sheet}!{record.row}"
        return f"{self._row_prefix}{index}"

    def _keyed(self, record: Record, index: int) -> str:
        """Many tables number their rows from 1, so even an `id` column is qualified by its file."""
        self.has_made_ids = True
        prefix = f"{self._file_id}#{record.sheet}!" if record.sheet else f"{self._file_id}#"
        place = record.row if record.sheet else index
        key = record.value("id")
        choices = [f"{prefix}{key}"] if isinstance(key, str | int) and key != "" else []
        choices += [f"{prefix}{place}", f"{prefix}{place}#row"]
        return next((id for id in choices if id not in self._taken_ids), choices[-1])

    def _note_unused(self, record: Record) -> None:
        reading = self._reading
        used = (reading.text_column, reading.id or "id", reading.title, "metadata", *reading.metadata_columns)
        used_names = set(map(field_name, used))
        for name, value in record.columns:
            if value is not None and field_name(name) not in used_names and len(self._unused) <= _COLUMNS_NAMED:
                self._unused[field_name(name)] = name
        if record.caption:
            self._file.notes.remark("the rows above a table's header are left out")

    def _doubt_numbers(self, record: Record, metadata: Mapping[str, object]) -> None:
        """1,200 could be either of two numbers, so it stays text, which a range of numbers doesn't match."""
        for name in self._reading.metadata_columns if record.cells else ():
            value = metadata.get(name)
            if isinstance(value, str) and name not in self._doubted and _FORMATTED_NUMBER.fullmatch(value):
                self._doubted.add(name)
                where = record.place.removeprefix(f"{self._file.name}, ")
                self._file.notes.remark(
                    f'{where}: "{name}" holds {quoted(value)}, which is kept as text; write numbers as 1200.5'
                )
