"""What ranks tell each other, as lines of JSON lists that may hold int32 arrays."""

import base64
import json
from collections.abc import Sequence
from typing import Any

import numpy


def line_of(command: Sequence[object]) -> bytes:
    return json.dumps(command, default=_encode_array).encode() + b"\n"


def read_line(line: bytes) -> list[Any]:
    command: list[Any] = json.loads(line, object_hook=_decode_array)
    return command


def _encode_array(array: numpy.ndarray) -> object:
    return {"shape": array.shape, "int32": base64.b64encode(array.astype(numpy.int32).tobytes()).decode()}


def _decode_array(fields: dict[str, Any]) -> numpy.ndarray:
    return numpy.frombuffer(bytearray(base64.b64decode(fields["int32"])), numpy.int32).reshape(fields["shape"])
