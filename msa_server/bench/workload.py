"""What is sent, and when."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

from msa_core.errors import InvalidArgument
from msa_server import limits
from msa_server.bench.words import Words
from msa_server.files.questions import read_records
from msa_server.files.rows.record import Record

_DOCUMENT_TOKENS = 200


@dataclass(frozen=True)
class Work:
    """A question, or a document to write."""

    text: str
    max_tokens: int = 0
    # From the run's start.
    at: float = 0.0
    is_write: bool = False


@dataclass(frozen=True)
class Lengths:
    input: int
    output: int
    # Each is drawn evenly from this share either side.
    spread: float = 0.0


@dataclass(frozen=True)
class Traced:
    """One request of a trace. A length of 0 wasn't given."""

    at: float
    question: str
    input_length: int
    output_length: int


def read_trace(path: Path, count: int | None) -> list[Traced]:
    """Rows of `timestamp` in milliseconds, `question` or `input_length`, and optionally `output_length`."""
    records = read_records(path, "timestamp")
    rows = sorted(((_number(r, "timestamp"), r) for r in records), key=lambda row: row[0])[:count]
    if not rows:
        raise InvalidArgument(f"{path} holds no requests")
    return [
        Traced(
            at=(milliseconds - rows[0][0]) / 1000,
            question=record.text("question") or "",
            input_length=0 if record.text("question") else _length(record, "input_length"),
            output_length=_length(record, "output_length") if record.text("output_length") else 0,
        )
        for milliseconds, record in rows
    ]


class Workload:
    def __init__(self, seed: int, words: Words, lengths: Lengths, write_share: float = 0.0) -> None:
        """Each plan has other synthetic text than the last, so that no run finds an earlier one cached."""
        self._chance = random.Random(seed)
        self._words = words
        self._lengths = lengths
        self._write_share = write_share

    def paced(self, count: int, rate: float, burstiness: float, questions: Sequence[str] = ()) -> list[Work]:
        """Gaps have a gamma distribution: a burstiness of 1 is Poisson, less is burstier, and infinity is even."""
        texts = cycle(questions)
        works = [
            Work(next(texts, "") or self._text(self._drawn(self._lengths.input)), self._drawn(self._lengths.output))
            for _ in range(count)
        ]
        at, gaps = 0.0, [1.0 if math.isinf(burstiness) else self._chance.gammavariate(burstiness, 1) for _ in works]
        # Scaled, so that even a short run has the rate that was asked for.
        scale = (count - 1) / rate / (sum(gaps[1:]) or 1)
        timed = [
            *works[:1],
            *(replace(w, at=(at := at + gap * scale)) for w, gap in zip(works[1:], gaps[1:], strict=True)),
        ]
        return list(self._with_writes(timed))

    def replayed(self, trace: Sequence[Traced]) -> list[Work]:
        works = [
            Work(row.question or self._text(row.input_length), row.output_length or self._lengths.output, row.at)
            for row in trace
        ]
        return list(self._with_writes(works))

    def _with_writes(self, works: list[Work]) -> Iterator[Work]:
        """They come on top of the questions, and are the given share of all requests."""
        owed = 0.5
        for work in works:
            yield work
            owed += self._write_share / (1 - self._write_share)
            while owed >= 1:
                owed -= 1
                yield Work(self._text(_DOCUMENT_TOKENS), at=work.at, is_write=True)

    def _drawn(self, length: int) -> int:
        return max(1, round(length * (1 + self._chance.uniform(-1, 1) * self._lengths.spread)))

    def _text(self, tokens: int) -> str:
        return self._words.text(tokens, self._chance)


def _number(record: Record, name: str) -> float:
    value = record.value(name)
    try:
        if math.isfinite(number := float(value)) and not isinstance(value, bool):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise record.error(f'"{name}" must be a number')


def _length(record: Record, name: str) -> int:
    if not 1 <= (length := _number(record, name)) <= limits.PROMPT_CHARACTERS or not length.is_integer():
        raise record.error(f'"{name}" must be a whole number from 1 to {limits.PROMPT_CHARACTERS}')
    return int(length)
