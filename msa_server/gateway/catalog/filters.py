"""Reads a filter, written as in MongoDB, into a small tree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import eq, ge, gt, le, lt
from typing import Any, TypeAlias

from msa_core.errors import InvalidArgument, quoted
from msa_server import limits
from msa_server.metadata import Scalar, leaves

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {"$gt": gt, "$gte": ge, "$lt": lt, "$lte": le}
_OPERATORS = ("$eq", "$ne", *COMPARISONS, "$in", "$nin", "$exists", "$not")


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


def holds(filter: Filter, metadata: dict[str, Any]) -> bool:
    """For one document. `labels.allowed` gives the same for all of a bank's."""
    if isinstance(filter, Test):
        return any(_passes(filter, value) for key, value in leaves(metadata) if key == filter.key)
    results = (holds(part, metadata) for part in filter.parts)
    return all(results) if filter.kind == "$and" else any(results) == (filter.kind == "$or")


def required_values(filter: Filter) -> dict[str, Scalar]:
    """By key, the one value that a document must have to match."""
    if isinstance(filter, Test):
        return {filter.key: filter.values[0]} if filter.operator == "$in" and len(filter.values) == 1 else {}
    parts = filter.parts if filter.kind == "$and" else ()
    return {key: value for part in parts for key, value in required_values(part).items()}


def all_of(*filters: dict[str, Any]) -> dict[str, Any]:
    """As they are written. An empty one allows everything."""
    given = list(filter(None, filters))
    return {"$and": given} if len(given) > 1 else next(iter(given), {})


def _passes(test: Test, value: Scalar) -> bool:
    if test.operator == "$exists":
        return True
    compare: Callable[[Any, Any], Any] = COMPARISONS.get(test.operator, eq)
    return any(kind_of(value) == kind_of(other) and compare(value, other) for other in test.values)


def kind_of(value: Scalar) -> str:
    """Values of different kinds never compare."""
    return "flag" if isinstance(value, bool) else "text" if isinstance(value, str) else "number"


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
        if not isinstance(value, str | int | float) or (operator in COMPARISONS and isinstance(value, bool)):
            raise InvalidArgument(f"{what} can't compare with {quoted(str(value))}")
        if isinstance(value, str):
            limits.require_short(f"the value of {what}", value, limits.FILTER_VALUE_CHARACTERS)
    if operator in COMPARISONS:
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
