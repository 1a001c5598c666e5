"""Metadata and filters as they are typed on a command line."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any

from google.protobuf.struct_pb2 import Struct

from msa_core.errors import InvalidArgument, quoted
from msa_server.cli.options.flags import flag
from msa_server.gateway.catalog.filters import parse_filter
from msa_server.metadata import plain, struct_of, typed

Conditions = Annotated[
    list[str] | None,
    flag("Only documents whose metadata matches: team=ops, 'year>=2020', or JSON. May be repeated.", metavar="TEST"),
]

_OPERATORS = {"==": "$eq", "!=": "$ne", ">=": "$gte", "<=": "$lte", "=": "$eq", ">": "$gt", "<": "$lt"}
_CONDITION = re.compile(rf"([^=!<>]+)({'|'.join(_OPERATORS)})(.*)", re.DOTALL)


def parse_assignments(texts: Iterable[str]) -> dict[str, object]:
    """A key that is given twice has a list."""
    values: dict[str, list[object]] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise InvalidArgument(f"--metadata takes KEY=VALUE, not {quoted(text)}")
        values.setdefault(key.strip(), []).append(typed(value.strip()))
    return {key: given if len(given) > 1 else given[0] for key, given in values.items()}


def parse_conditions(texts: Iterable[str]) -> Struct:
    """One filter that holds if all of them do."""
    filters = [filter for filter in map(_condition, texts) if filter]
    struct = struct_of({"$and": filters} if filters else {})
    parse_filter(plain(struct))
    return struct


def _condition(text: str) -> Any:
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"--filter {quoted(text)} isn't JSON: {error}") from None
    if not (match := _CONDITION.fullmatch(text)):
        raise InvalidArgument(f"--filter takes a test such as team=ops or 'year>=2020', or JSON, not {quoted(text)}")
    return {match[1].strip(): {_OPERATORS[match[2]]: typed(match[3].strip())}}
