"""One row or object of a file that holds many."""

import contextlib
import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msa_core.errors import InvalidArgument
from msa_server.metadata import DEPTH, typed


class MissingField(InvalidArgument):
    """At a file's start, a sign that it holds something else than what was hoped for."""


def field_name(name: object) -> str:
    """Names match whatever their case and the space around them."""
    return str(name).strip().casefold()


@dataclass(frozen=True)
class Record:
    place: str
    # Each name as the file spells it, with its value.
    columns: Sequence[tuple[str, Any]] = ()
    # Why it couldn't be parsed. It is raised when the record is used, so the file can go on.
    fault: str = ""
    # Its values are a table's cells, which are all text.
    cells: bool = False
    # It is all that its file holds, as settings are.
    is_alone: bool = False
    # What stands above its table, and where it is in a workbook.
    caption: str = ""
    sheet: str = ""
    row: int = 0

    @classmethod
    def of(cls, place: str, item: object, main: str) -> "Record":
        """A bare string stands for `{main: string}`."""
        if isinstance(item, str):
            return cls(place, [(main, item)])
        if isinstance(item, Mapping):
            return cls(place, [(str(key), value) for key, value in item.items()])
        return cls(place, fault=f'expected a string or an object with "{main}"')

    @cached_property
    def fields(self) -> dict[str, Any]:
        return {field_name(name): value for name, value in self.columns}

    def as_lines(self) -> str:
        """A line of "column: value" for each column that has a value."""
        if self.fault:
            raise self.error(self.fault)
        lines = (line for name, value in self.columns for line in _lines(name, value, DEPTH))
        return "\n".join(lines).encode(errors="replace").decode()

    def error(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{self.place}: {problem}")

    def text(self, name: str) -> str | None:
        """A string field. A whole number counts as its digits, since ids and answers often are."""
        value = self.value(name)
        return None if value is None else self._as_text(name, value)

    def required(self, name: str) -> str:
        if (value := self.text(name)) is None:
            kind = InvalidArgument if field_name(name) in self.fields else MissingField
            raise kind(f'{self.place}: "{name}" is missing or empty; its fields are {list(self.fields)[:8]}')
        return value

    def texts(self, name: str) -> list[str]:
        """A list of strings, or one alone."""
        value = self.value(name)
        values = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [self._as_text(name, item) for item in values]

    def metadata(self, columns: Iterable[str]) -> dict[str, object]:
        """Its `metadata` object, which may be written out as JSON, with the named fields added."""
        own = self.value("metadata")
        if isinstance(own, str) and own.startswith("{"):
            with contextlib.suppress(ValueError, RecursionError):
                own = json.loads(own)
        found = dict(own) if isinstance(own, Mapping) else {} if own is None else {"metadata": own}
        for name in columns:
            if (value := self.value(name)) is not None:
                found[name] = typed(value) if self.cells else value
        return found

    def value(self, name: str) -> Any:
        if self.fault:
            raise self.error(self.fault)
        return self.fields.get(field_name(name))

    def _as_text(self, name: str, value: object) -> str:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise self.error(f'"{name}" must be a string, not {reprlib.repr(value)}')
        try:
            return str(value).encode().decode()
        except UnicodeEncodeError:
            raise self.error(f'"{name}" holds half of a surrogate pair, which isn\'t text') from None


def _lines(name: str, value: object, depth: int) -> Iterator[str]:
    """A nested key is joined to its parent's by a dot."""
    if not depth:
        raise InvalidArgument(f"a row is nested more than {DEPTH} deep")
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _lines(f"{name}.{key}", item, depth - 1)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _lines(name, item, depth - 1)
    elif value not in (None, "") and not isinstance(value, bytes):
        yield f"{name}: {value}"
