"""The API's messages as plain values."""

from typing import Any

from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct

from msa_core.proto import api
from msa_server.metadata import plain

# The ways to finish without an answer, in words.
UNANSWERED = {
    api.FINISH_REASON_NOTHING_RELEVANT: "no passage is relevant, so the model wasn't asked",
    api.FINISH_REASON_NO_ANSWER: "the model ended without an answer",
    api.FINISH_REASON_MAX_ROUNDS: "no answer within the most rounds allowed",
    api.FINISH_REASON_MAX_INJECTED_TOKENS: "no answer within the most passage text allowed",
}


def fields(message: Message) -> dict[str, Any]:
    """A message for JSON. Unlike protobuf's own mapping, it keeps zeros and writes int64 as numbers."""

    def convert(value: Any) -> Any:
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
