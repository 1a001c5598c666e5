"""What the command prints. Results go to standard output, and all else to standard error."""

import contextlib
import json
import re
import sys
from typing import Any

from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct

from msa_core.proto import api
from msa_server.metadata import plain

# A document could otherwise move the cursor or retitle the window.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def safe(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def excerpt(text: str, width: int = 100) -> str:
    line = " ".join(safe(text).split())
    return line if len(line) <= width else line[: width - 1] + "…"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # A log on a full disk mustn't stop a server.
        print(safe(message).replace("\n", " "), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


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


def finish_reason(answer: api.Answer) -> str:
    return str(api.FinishReason.Name(answer.finish_reason)).removeprefix("FINISH_REASON_").lower()


def answer_json(answer: api.Answer) -> dict[str, Any]:
    return {
        "question": answer.question,
        "answer": answer.text,
        "finish_reason": finish_reason(answer),
        "citations": [_without_blanks(fields(citation)) for citation in answer.citations],
        "rounds": [
            {"routing": {str(s.layer): [fields(hit) for hit in s.hits] for s in routed.selections}}
            for routed in answer.rounds
        ],
        "transcript": answer.transcript,
        "usage": fields(answer.usage),
        "timings": fields(answer.timings),
        "notices": list(answer.notices),
        "missing_shards": list(answer.missing_shards),
    }


def hit_json(hit: api.SearchHit) -> dict[str, Any]:
    return _without_blanks(fields(hit))


def document_json(document: api.Document) -> dict[str, Any]:
    described = {"title": document.title, "metadata": plain(document.metadata)}
    return _without_blanks({"id": document.id, "text": document.text} | described)


def _without_blanks(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value or key not in ("title", "page", "metadata")}
