"""Metadata as indexed rows, and the passages that a filter allows."""

import operator
from collections.abc import Iterator
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Connection, Subquery, exists, select, true

from msa_server import limits
from msa_server.gateway.catalog import banks, history
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.filters import COMPARISONS, Filter, Group, Test, kind_of
from msa_server.gateway.catalog.schema import labels, relabellings
from msa_server.metadata import leaves

_MOST_RUNS = 64


def label_rows(uuid: str, first: int, count: int, metadata: dict[str, Any]) -> Iterator[dict[str, Any]]:
    blank = {"bank": uuid, "first": first, "count": count, "text": None, "number": None, "flag": None}
    for key, value in leaves(metadata):
        # One character past what a filter may hold keeps a longer string unequal to all of them, and in order.
        kept = value[: limits.FILTER_VALUE_CHARACTERS + 1] if isinstance(value, str) else value
        yield blank | {"key": key, kind_of(value): kept if isinstance(kept, str | bool) else float(kept)}


class Allowed(NamedTuple):
    """The passages that a filter allows. Whether one exists at a request's version is for the shards to say."""

    # A bit per number.
    bits: bytes
    # The bank as it was when they were worked out, and its history's mark on that version.
    bank: Bank
    mark: int | None


def allowed(db: Connection, bank: Bank, filter: Filter, earlier: Allowed | None = None) -> Allowed:
    """With the same filter's `earlier` result, it looks only at the passages that have come or changed since."""
    bank = banks.again(db, bank)
    stale = _changed_since(db, bank, earlier) if earlier else None
    if earlier and stale is not None:
        flags = numpy.unpackbits(numpy.frombuffer(earlier.bits, numpy.uint8), count=bank.next_number, bitorder="little")
        for numbers in stale:
            flags[numbers.start : numbers.stop] = _matching(db, _labels_of(bank, numbers), filter, numbers)
    else:
        flags = _matching(db, _labels_of(bank), filter, range(bank.next_number)).view(numpy.uint8)
    bits = numpy.packbits(flags, bitorder="little").tobytes()
    return Allowed(bits, bank, history.mark_at(db, bank.uuid, bank.version))


def has_key(db: Connection, bank: Bank, key: str) -> bool:
    return bool(db.scalar(select(exists().where(labels.c.bank == bank.uuid, labels.c.key == key))))


def numbers_in(allowed: bytes) -> list[int]:
    flags = numpy.unpackbits(numpy.frombuffer(allowed, numpy.uint8), bitorder="little")
    return list(map(int, flags.nonzero()[0]))


def allows(allowed: bytes | None, number: int) -> bool:
    return allowed is None or (0 <= number < 8 * len(allowed) and bool(allowed[number >> 3] >> (number & 7) & 1))


def _changed_since(db: Connection, bank: Bank, earlier: Allowed) -> list[range] | None:
    """Runs of numbers. None if the catalog can't tell any more, or if it is less work to begin afresh."""
    then = earlier.bank
    if (
        not then.next_number
        or then.version < bank.horizon
        or history.mark_at(db, bank.uuid, then.version) != earlier.mark
    ):
        return None
    of = relabellings.c
    since = select(of.first, of["count"]).where(of.bank == bank.uuid, of.version > then.version)
    relabelled = [range(first, first + count) for first, count in db.execute(since.limit(_MOST_RUNS))]
    return None if len(relabelled) == _MOST_RUNS else [*relabelled, range(then.next_number, bank.next_number)]


def _labels_of(bank: Bank, numbers: range | None = None) -> Subquery:
    own = select(labels).where(labels.c.bank == bank.uuid)
    if numbers is None:
        return own.subquery()
    # The limit is never reached. It keeps a planner from going by a test's key, through the whole bank.
    within = own.where(labels.c.first.between(numbers.start, numbers.stop - 1))
    return within.limit(min(len(numbers) * limits.METADATA_VALUES, 2**31 - 1)).subquery()


def _matching(db: Connection, among: Subquery, filter: Filter, numbers: range) -> NDArray[numpy.bool_]:
    """For each of `numbers`, whose labels are `among`."""
    size = len(numbers)
    if isinstance(filter, Group):
        parts = (_matching(db, among, part, numbers) for part in filter.parts)
        if filter.kind == "$and":
            return reduce(operator.and_, parts, numpy.ones(size, bool))
        either = reduce(operator.or_, parts, numpy.zeros(size, bool))
        return either if filter.kind == "$or" else ~either
    keyed = select(among.c.first, among.c["count"]).where(among.c.key == filter.key)
    rows = (row for condition in _alternatives(among, filter) for row in db.execute(keyed.where(condition)))
    spans = numpy.fromiter(chain.from_iterable(rows), numpy.int64)
    starts = spans[::2] - numbers.start
    edges = numpy.bincount(starts, minlength=size + 1) - numpy.bincount(starts + spans[1::2], minlength=size + 1)
    return edges.cumsum()[:-1] > 0


def _alternatives(among: Subquery, test: Test) -> list[ColumnElement[bool]]:
    """A label passes with any of them. Each is on one column, so that an index serves it."""
    if test.operator == "$exists":
        return [true()]
    values = [(kind_of(value), value if isinstance(value, str | bool) else float(value)) for value in test.values]
    if test.operator in COMPARISONS:
        return [COMPARISONS[test.operator](among.c[column], value) for column, value in values]
    columns = dict.fromkeys(column for column, _ in values)
    return [among.c[name].in_([value for column, value in values if column == name]) for name in columns]
