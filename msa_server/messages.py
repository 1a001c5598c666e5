"""The API's messages as plain values."""

from typing import Any

from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct
from google.protobuf.timestamp_pb2 import Timestamp

from msa_server.metadata import plain


def fields(message: Message) -> dict[str, Any]:
    """A message for JSON. Unlike protobuf's own mapping, it keeps zeros and writes int64 as numbers."""

    def convert(value: Any) -> Any:
        if isinstance(value, Timestamp):
            return value.ToJsonString()
        return plain(value) if isinstance(value, Struct) else fields(value) if isinstance(value, Message) else value

    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence:
            result[field.name] = convert(value) if message.HasField(field.name) else None
        elif field.enum_type:
            prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
            result[field.name] = field.enum_type.values_by_number[value].name.removeprefix(prefix).lower()
        else:
            result[field.name] = value if isinstance(value, str | int | float) else list(map(convert, value))
    return result


def timestamp(seconds: float | None) -> Timestamp | None:
    if seconds is None:
        return None
    whole, micros = divmod(round(seconds * 10**6), 10**6)
    return Timestamp(seconds=whole, nanos=1000 * micros)


def seconds_in(message: Message, field: str) -> float | None:
    """Of a Timestamp field, since 1970 and to the microsecond."""
    moment: Timestamp = getattr(message, field)
    return (moment.seconds * 10**6 + moment.nanos // 1000) / 10**6 if message.HasField(field) else None
