"""A JSON list or JSON Lines, as records that know their place in the file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msa_core.errors import InvalidArgument
from msa_server.files.decoding import read_text


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    place: str

    def error(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{self.place}: {problem}")

    def text(self, key: str) -> str | None:
        """A string field. A whole number counts as its digits, since ids and answers often are."""
        value = self.fields.get(key)
        return None if value is None else self._as_text(key, value)

    def required(self, key: str) -> str:
        if (value := self.text(key)) is None:
            raise self.error(f'"{key}" is missing or null; its keys are {list(self.fields)[:8]}')
        return value

    def texts(self, key: str) -> list[str]:
        """A list of strings, or one alone."""
        value = self.fields.get(key)
        values = value if isinstance(value, list) else [] if value is None else [value]
        return [self._as_text(key, item) for item in values]

    def _as_text(self, key: str, value: object) -> str:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise self.error(f'"{key}" must be a string, not {json.dumps(value)[:40]}')
        try:
            return str(value).encode().decode()
        except UnicodeEncodeError:
            raise self.error(f'"{key}" holds half of a surrogate pair, which isn\'t text') from None


def read_records(path: Path, main_key: str) -> list[Record]:
    """A bare string stands for `{main_key: string}`."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        items = [(f"{path}, item {index}", item) for index, item in enumerate(_parse(text, path, 0))]
    else:
        items = [(f"{path}, line {line}", item) for line, item in _values(text, path)]
    records = []
    for place, item in items:
        if not isinstance(item, str | dict):
            raise InvalidArgument(f'{place}: expected a string or an object with "{main_key}"')
        records.append(Record({main_key: item} if isinstance(item, str) else item, place))
    return records


def _values(text: str, path: Path) -> list[tuple[int, Any]]:
    """Each JSON value with its line: one per line, or a single object spread over many."""
    try:
        return [(1, json.loads(text))]
    except (ValueError, RecursionError):
        # Not splitlines(), which would also break at U+2028 inside a string.
        return [(n + 1, _parse(line, path, n)) for n, line in enumerate(text.split("\n")) if line.strip()]


def _parse(text: str, path: Path, lines_before: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"{path}, line {lines_before + error.lineno}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{path}, line {lines_before + 1}: not usable JSON: {error}") from None
