"""Documents' metadata: any JSON object, as a protobuf Struct on the wire and as plain values elsewhere."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from google.protobuf.struct_pb2 import Struct, Value

from msa_core.errors import InvalidArgument, quoted

Scalar: TypeAlias = str | float | bool

DEPTH = 16
# A Struct's numbers are doubles, which hold whole numbers exactly up to here.
_EXACT = 2**53


def json_object(text: str, name: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{name} must be a JSON object, and isn't JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidArgument(f"{name} must be a JSON object, not {quoted(text)}")
    return value


def plain(struct: Struct, depth: int = DEPTH) -> dict[str, Any]:
    """With its keys in order, and whole numbers as such."""
    return {key: _plain(struct.fields[key], depth) for key in sorted(struct.fields)}


def _plain(value: Value, depth: int) -> Any:
    if not depth:
        raise InvalidArgument(f"metadata or a filter is nested more than {DEPTH} deep")
    match value.WhichOneof("kind"):
        case "struct_value":
            return plain(value.struct_value, depth - 1)
        case "list_value":
            return [_plain(item, depth - 1) for item in value.list_value.values]
        case "number_value":
            number = value.number_value
            if not math.isfinite(number):
                raise InvalidArgument(f"metadata and filters can't hold the number {number}")
            return int(number) if number.is_integer() and abs(number) <= _EXACT else number
        case "string_value":
            return value.string_value
        case "bool_value":
            return value.bool_value
    return None


def struct_of(values: Mapping[Any, object]) -> Struct:
    """From what a file or a flag gave. What JSON or a double can't hold, such as a date or a long id, becomes text."""
    struct = Struct()
    try:
        struct.update(_storable(values, DEPTH + 1))
    except ValueError:
        raise InvalidArgument("metadata or a filter holds half of a surrogate pair, which isn't text") from None
    return struct


def _storable(value: object, depth: int) -> Any:
    if not depth:
        raise InvalidArgument(f"metadata or a filter is nested more than {DEPTH} deep")
    if isinstance(value, Mapping):
        return {str(key): _storable(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item, depth - 1) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str) or (isinstance(value, int) and abs(value) <= _EXACT):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Scalar]]:
    """What filters can test: each item of a list under the list's key, and nested keys joined by dots."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, key)
    elif value is not None:
        yield key, value


def typed(text: str) -> Scalar:
    """A table's cell or a flag's value: a number or a boolean if JSON would read it so, and else the text.

    So `2024` is a number, while `007` and `"2024"` are text.
    """
    try:
        value = json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)) else text
