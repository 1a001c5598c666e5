"""Errors that users see. Each names its cause in one line and maps to a gRPC status."""

from grpc import StatusCode


class MsaError(Exception):
    code = StatusCode.INTERNAL


class InvalidArgument(MsaError):
    code = StatusCode.INVALID_ARGUMENT


class NotFound(MsaError):
    code = StatusCode.NOT_FOUND


class AlreadyExists(MsaError):
    code = StatusCode.ALREADY_EXISTS


class Unsupported(MsaError):
    code = StatusCode.UNIMPLEMENTED


class Mismatch(MsaError):
    """Two parties disagree on the model, a format or a setting."""

    code = StatusCode.FAILED_PRECONDITION


class RouterMissing(Mismatch):
    """A prefill node hasn't been given the bank's router yet."""


class Unavailable(MsaError):
    code = StatusCode.UNAVAILABLE


class Exhausted(MsaError):
    code = StatusCode.RESOURCE_EXHAUSTED


class DeadlineExceeded(MsaError):
    code = StatusCode.DEADLINE_EXCEEDED


class Corrupt(MsaError):
    code = StatusCode.DATA_LOSS


def quoted(text: str, limit: int = 80) -> str:
    """Users' text, made safe for a one-line message."""
    return repr(text if len(text) <= limit else text[:limit] + "…")


def describe(error: BaseException) -> str:
    """Any exception as one line."""
    text = " ".join(str(error).splitlines())
    return text if isinstance(error, MsaError) else f"{type(error).__name__}: {text}"
