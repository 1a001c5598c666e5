"""Tells a table's header from its data."""

import re
from collections import Counter
from collections.abc import Sequence

# The first that a cell matches is its type. Any other cell is words.
_TYPES = {
    "year": re.compile(r"(19|20)\d\d"),
    "date": re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].{1,20})?"),
    "number": re.compile(r"[-+(]?[$€£¥]?\s?\d[\d\s.,']*[%€)]?"),
    "address": re.compile(r"https?://\S+|[^\s@]+@[^\s@]+\.\w+"),
}
_WORDS = "words"
_LONGEST_NAME = 200


def is_data(row: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """True if the row has numbers, dates or addresses, and each is of the same type as its column below."""
    typed = [(type_of(cell), column_type(below, index)) for index, cell in enumerate(row) if cell]
    values = [own == usual for own, usual in typed if own != _WORDS and usual]
    return (bool(values) and all(values)) or any(len(cell) > _LONGEST_NAME for cell in row)


def is_words(row: Sequence[str]) -> bool:
    return all(type_of(cell) == _WORDS for cell in row)


def type_of(cell: str) -> str:
    if len(cell) > _LONGEST_NAME:
        return _WORDS
    return next((name for name, pattern in _TYPES.items() if pattern.fullmatch(cell)), _WORDS)


def column_type(rows: Sequence[Sequence[str]], index: int) -> str:
    """The commonest. Empty if the column is."""
    types = Counter(type_of(row[index]) for row in rows if index < len(row) and row[index])
    return types.most_common(1)[0][0] if types else ""


def joined(rows: Sequence[Sequence[str]]) -> list[str]:
    """A header of several rows as one, such as "Q1 North"."""
    width = max(map(len, rows))
    columns = ([row[index] for row in rows if index < len(row) and row[index]] for index in range(width))
    return [" ".join(dict.fromkeys(column)) for column in columns]
