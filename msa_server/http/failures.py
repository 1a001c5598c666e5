"""Errors as HTTP statuses, with bodies in the OpenAI API's shape."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.responses import Response

from msa_core import errors
from msa_core.errors import Abandoned, Exhausted, InvalidArgument, MsaError, NotFound, Unauthenticated, quoted

Model = TypeVar("Model", bound=BaseModel)


class BadParameter(InvalidArgument):
    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param


class ModelNotFound(NotFound):
    pass


class TooLarge(InvalidArgument):
    pass


# The first that fits. Any other is 500.
_STATUSES: dict[type[MsaError], int] = {
    TooLarge: 413,
    InvalidArgument: 400,
    errors.Unsupported: 400,
    Unauthenticated: 401,
    errors.PermissionDenied: 403,
    NotFound: 404,
    errors.AlreadyExists: 409,
    errors.Mismatch: 409,
    Exhausted: 429,
    errors.Unavailable: 503,
    errors.DeadlineExceeded: 504,
}
# A union's members show in a fault's path by their types' names.
_MEMBER = re.compile(r"str|bool|[A-Z][a-z]+[A-Za-z]*|.*\[.*\]")
_CODES: dict[type[MsaError], str] = {
    ModelNotFound: "model_not_found",
    errors.OverQuota: "insufficient_quota",
    errors.TooLong: "context_length_exceeded",
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass(frozen=True)
class Problem:
    """`code` is the gRPC status in lower case, `model_not_found`, `insufficient_quota` or `context_length_exceeded`."""

    message: str
    type: str
    param: str | None
    code: str


@dataclass(frozen=True)
class Failure:
    error: Problem
    # As in Anthropic's API.
    type: str = "error"


def failure_of(error: MsaError, status: int = 0) -> Failure:
    status = status or _status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = _CODES.get(type(error), error.code.name.lower())
    return Failure(Problem(str(error), kind, getattr(error, "param", None), code))


def refusal(error: MsaError, status: int = 0, headers: Mapping[str, str] | None = None) -> Response:
    status, headers = status or _status_of(error), dict(headers or {})
    if isinstance(error, errors.OverQuota):
        headers["x-should-retry"] = "false"
    elif isinstance(error, Exhausted):
        headers["retry-after"] = str(max(1, math.ceil(error.retry_seconds)))
        headers["retry-after-ms"] = str(round(1000 * error.retry_seconds))
    elif isinstance(error, Unauthenticated):
        headers["www-authenticate"] = "Bearer"
    elif status in (409, 500) or isinstance(error, Abandoned):  # The OpenAI SDK would send these again.
        headers["x-should-retry"] = "false"
    return Response(json.dumps(asdict(failure_of(error, status))), status, headers, "application/json")


def invalid(faults: Sequence[Mapping[str, Any]], content_type: str) -> InvalidArgument:
    """From what pydantic found. Of a union's faults, the deepest is the one that the caller meant."""
    first = faults[0]
    if first["type"] == "json_invalid":
        return InvalidArgument(f"the body isn't JSON: {first['ctx']['error']}")
    if len(first["loc"]) == 1:
        sent = f", and this is {quoted(content_type)}" if content_type and "json" not in content_type else ""
        return InvalidArgument(f"the body must be a JSON object, sent as application/json{sent}")
    fault = max((fault for fault in faults if fault["loc"][:2] == first["loc"][:2]), key=lambda f: len(f["loc"]))
    path = ".".join(str(part) for part in fault["loc"][1:] if not _MEMBER.fullmatch(str(part)))
    what = {"missing": "is required", "extra_forbidden": "isn't supported"}.get(fault["type"])
    return BadParameter(path, f"{quoted(path)} {what or 'is invalid: ' + fault['msg']}")


def validated(kind: type[Model], value: object, *within: str) -> Model:
    """For a part of a body, or a body that was made of another."""
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise invalid([{**fault, "loc": ("body", *within, *fault["loc"])} for fault in error.errors()], "") from None


def _status_of(error: MsaError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
