"""Records from a JSON list or JSON Lines, one at a time."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from msa_core.errors import InvalidArgument
from msa_server.files.decoding import LONGEST_RECORD, TOO_LONG, bounded_lines, checked, open_text
from msa_server.files.opening import File
from msa_server.files.rows.record import Record

_PIECE = 1 << 16


def read_json(file: File) -> Iterator[Record]:
    main = file.reading.text_column
    with open_text(file) as text:
        opening = text.read(_PIECE).lstrip("\ufeff \t\n").partition("\n")[0].strip()
        text.seek(0)
        pieces = checked(iter(partial(text.read, _PIECE), ""), file)
        if opening.startswith("["):
            yield from _list(_Scanner(pieces, file.name), main)
            return
        if opening == "{":
            records = _objects(_Scanner(pieces, file.name), main)
        else:
            records = _lines(bounded_lines(text, file), file.name, main)
        first = list(islice(records, 2))
        if len(first) == 1 and file.kind == ".json":
            first = [replace(first[0], is_alone=True)]
        yield from chain(first, records)


def _objects(scanner: "_Scanner", main: str) -> Iterator[Record]:
    """One after another, each spread over many lines."""
    while scanner.peek():
        yield Record.of(scanner.place, scanner.value(), main)


def _lines(text: Iterable[str | None], name: str, main: str) -> Iterator[Record]:
    for number, line in enumerate(text, 1):
        place = f"{name}, line {number}"
        if line is None:
            yield Record(place, fault=TOO_LONG)
        elif not line.isspace():
            try:
                record = Record.of(place, json.loads(line), main)
            except (ValueError, RecursionError) as error:
                record = Record(place, fault=f"not valid JSON: {getattr(error, 'msg', error)}")
            yield record


def _list(scanner: "_Scanner", main: str) -> Iterator[Record]:
    scanner.expect("[")
    while scanner.peek() != "]":
        yield Record.of(scanner.place, scanner.value(), main)
        if scanner.peek() != "]":
            scanner.expect(",")
    scanner.expect("]")
    if scanner.peek():
        raise InvalidArgument(f"{scanner.place}: not valid JSON: there is more after the list")


class _Scanner:
    """Holds only as much of the text as the value in hand needs.

    ijson's compiled parser would do, but it silently reads half a surrogate pair as "?", refuses a whole file for
    one NaN or a long id, and gives no line for an error.
    """

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces = pieces
        self._name = name
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._at = 0
        self._line = 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that isn't space; empty at the end."""
        while self._at < len(self._buffer) or self._refill():
            if not (character := self._buffer[self._at]).isspace():
                return character
            self._advance(self._at + 1)
        return ""

    def expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            what = f"expected '{character}'" if found else "the file ends before its list does"
            raise InvalidArgument(f"{self.place}: not valid JSON: {what}")
        self._advance(self._at + 1)

    def value(self) -> object:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                is_too_long = len(self._buffer) - self._at > LONGEST_RECORD
                if not is_too_long and self._refill():
                    continue
                if is_too_long and error.msg.startswith("Unterminated"):
                    raise InvalidArgument(f"{self.place}: {TOO_LONG}") from None
                self._advance(error.pos)
                raise InvalidArgument(f"{self.place}: not valid JSON: {error.msg}") from None
            except (ValueError, RecursionError) as error:
                raise InvalidArgument(f"{self.place}: not valid JSON: {error}") from None
            self._advance(end)
            return value

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _refill(self) -> bool:
        """Doubles what is in hand, so that a long value is parsed only a few times."""
        in_hand = len(self._buffer) - self._at
        if more := "".join(islice(self._pieces, 1 + max(0, min(in_hand, LONGEST_RECORD - in_hand)) // _PIECE)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
