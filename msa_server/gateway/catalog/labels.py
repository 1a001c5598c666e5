"""Metadata as indexed rows, and the passages that a filter allows."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Connection, or_, select

from msa_server import limits
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.filters import Filter, Group, Test
from msa_server.gateway.catalog.schema import labels
from msa_server.metadata import Scalar, leaves

_COMPARISONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def label_rows(uuid: str, first: int, count: int, metadata: dict[str, Any]) -> Iterator[dict[str, Any]]:
    blank = {"bank": uuid, "first": first, "count": count, "text": None, "number": None, "flag": None}
    for key, value in leaves(metadata):
        # One character past what a filter may hold keeps a longer string unequal to all of them, and in order.
        kept = value[: limits.FILTER_VALUE_CHARACTERS + 1] if isinstance(value, str) else value
        yield blank | {"key": key, _column_of(value): kept if isinstance(kept, str | bool) else float(kept)}


def allowed(db: Connection, bank: Bank, filter: Filter) -> bytes:
    """A bit per number. Whether the passage exists at a request's version is for the shards to say."""
    return numpy.packbits(_matching(db, bank, filter), bitorder="little").tobytes()


def allows(allowed: bytes | None, number: int) -> bool:
    return allowed is None or (0 <= number < 8 * len(allowed) and bool(allowed[number >> 3] >> (number & 7) & 1))


def _matching(db: Connection, bank: Bank, filter: Filter) -> NDArray[numpy.bool_]:
    if isinstance(filter, Group):
        parts = (_matching(db, bank, part) for part in filter.parts)
        if filter.kind == "$and":
            return reduce(operator.and_, parts, numpy.ones(bank.next_number, bool))
        either = reduce(operator.or_, parts, numpy.zeros(bank.next_number, bool))
        return either if filter.kind == "$or" else ~either
    rows = db.execute(
        select(labels.c.first, labels.c["count"]).where(
            labels.c.bank == bank.uuid, labels.c.key == filter.key, *_conditions(filter)
        )
    )
    spans = numpy.fromiter((value for row in rows if row[0] < bank.next_number for value in row), numpy.int64)
    starts, ends = spans[::2], spans[::2] + spans[1::2]
    edges = numpy.bincount(starts, minlength=bank.next_number + 1) - numpy.bincount(
        ends, minlength=bank.next_number + 1
    )
    return edges.cumsum()[:-1] > 0


def _conditions(test: Test) -> list[ColumnElement[bool]]:
    if test.operator == "$exists":
        return []
    values = [(_column_of(value), value if isinstance(value, str | bool) else float(value)) for value in test.values]
    if test.operator in _COMPARISONS:
        return [_COMPARISONS[test.operator](labels.c[column], value) for column, value in values]
    columns = dict.fromkeys(column for column, _ in values) or ["text"]
    return [or_(*(labels.c[name].in_([value for column, value in values if column == name]) for name in columns))]


def _column_of(value: Scalar) -> str:
    return "flag" if isinstance(value, bool) else "text" if isinstance(value, str) else "number"
