"""Reads a filter, written as in MongoDB, into a small tree."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from msa_core.errors import InvalidArgument, quoted
from msa_server import limits
from msa_server.metadata import Scalar

_RANGES = ("$gt", "$gte", "$lt", "$lte")
_OPERATORS = ("$eq", "$ne", *_RANGES, "$in", "$nin", "$exists", "$not")


@dataclass(frozen=True)
class Test:
    """Holds if any of the document's values under `key` passes."""

    key: str
    # $in, $exists or a range.
    operator: str
    values: list[Scalar] = field(default_factory=list)


@dataclass(frozen=True)
class Group:
    # $and, $or or $nor.
    kind: str
    parts: list["Filter"]


Filter: TypeAlias = Test | Group


def parse_filter(clauses: dict[str, Any]) -> Filter:
    filter = _filter(clauses)
    tests = list(_tests_in(filter))
    limits.require_between("the number of a filter's tests", len(tests), 0, limits.FILTER_TESTS)
    values = sum(len(test.values) for test in tests)
    limits.require_between("the number of a filter's values", values, 0, limits.FILTER_VALUES)
    return filter


def _filter(clauses: Any) -> Filter:
    if not isinstance(clauses, dict):
        raise InvalidArgument(f"a filter must be an object, not {quoted(str(clauses))}")
    return _all([_clause(key, value) for key, value in clauses.items()])


def _clause(key: str, value: Any) -> Filter:
    if key == "$not":
        return _not(_filter(value))
    if key in ("$and", "$or"):
        if not isinstance(value, list) or not value or not all(value):
            raise InvalidArgument(f"{key} takes a list of one or more filters, none of them empty")
        return Group(key, list(map(_filter, value)))
    if key.startswith("$"):
        raise InvalidArgument(f"a filter has {quoted(key)} where a key, $and, $or or $not belongs")
    return _field(key, value)


def _field(key: str, value: Any) -> Filter:
    if not isinstance(value, dict):
        return _test(key, "$eq", value)
    if not value:
        raise InvalidArgument(f"the filter on {quoted(key)} tests nothing")
    return _all([_test(key, operator, operand) for operator, operand in value.items()])


def _test(key: str, operator: str, operand: Any) -> Filter:
    what = f"{operator} on {quoted(key)}"
    if operator not in _OPERATORS:
        raise InvalidArgument(
            f"the filter on {quoted(key)} has {quoted(operator)}, which isn't one of {', '.join(_OPERATORS)}; "
            "a nested key is written a.b"
        )
    if operator == "$not":
        return _not(_field(key, operand))
    if operator == "$exists":
        if not isinstance(operand, bool):
            raise InvalidArgument(f"{what} takes true or false")
        return Test(key, operator) if operand else _not(Test(key, operator))
    if (listed := operator in ("$in", "$nin")) != isinstance(operand, list):
        raise InvalidArgument(f"{what} takes a list" if listed else f"{what} takes one value; $in takes a list")
    values = operand if listed else [operand]
    for value in values:
        if not isinstance(value, str | int | float) or (operator in _RANGES and isinstance(value, bool)):
            raise InvalidArgument(f"{what} can't compare with {quoted(str(value))}")
        if isinstance(value, str):
            limits.require_short(f"the value of {what}", value, limits.FILTER_VALUE_CHARACTERS)
    if operator in _RANGES:
        return Test(key, operator, values)
    return Test(key, "$in", values) if operator in ("$eq", "$in") else _not(Test(key, "$in", values))


def _all(parts: list[Filter]) -> Filter:
    return parts[0] if len(parts) == 1 else Group("$and", parts)


def _not(filter: Filter) -> Filter:
    return Group("$nor", [filter])


def _tests_in(filter: Filter) -> Iterator[Test]:
    if isinstance(filter, Test):
        yield filter
    else:
        for part in filter.parts:
            yield from _tests_in(part)
