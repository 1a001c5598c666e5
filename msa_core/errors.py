"""Errors that users see. Each names its cause in one line and maps to a gRPC status."""

import logging
import traceback

from grpc import StatusCode

log = logging.getLogger(__name__)


class MsaError(Exception):
    code = StatusCode.INTERNAL


class InvalidArgument(MsaError):
    code = StatusCode.INVALID_ARGUMENT


class TooLong(InvalidArgument):
    """A prompt is longer than the model can read."""


class NotFound(MsaError):
    code = StatusCode.NOT_FOUND


class AlreadyExists(MsaError):
    code = StatusCode.ALREADY_EXISTS


class Unsupported(MsaError):
    code = StatusCode.UNIMPLEMENTED


class Mismatch(MsaError):
    """Two parties disagree on the model, a format or a setting."""

    code = StatusCode.FAILED_PRECONDITION


class Unavailable(MsaError):
    code = StatusCode.UNAVAILABLE


class Abandoned(Unavailable):
    """It failed on one node after another. It may be what kills them, so clients don't send it again."""


class Exhausted(MsaError):
    """Refused before anything was done, so it may be sent again."""

    code = StatusCode.RESOURCE_EXHAUSTED

    def __init__(self, message: str, retry_seconds: float = 0.0) -> None:
        super().__init__(f"{message}; try again in {retry_seconds:.1f} s" if retry_seconds else message)
        self.retry_seconds = retry_seconds


class OverQuota(Exhausted):
    """A key has used up its tokens or its storage, so sending it again soon won't help."""


class Unauthenticated(MsaError):
    code = StatusCode.UNAUTHENTICATED


class PermissionDenied(MsaError):
    code = StatusCode.PERMISSION_DENIED


class DeadlineExceeded(MsaError):
    code = StatusCode.DEADLINE_EXCEEDED


class Corrupt(MsaError):
    code = StatusCode.DATA_LOSS


def error_for(code: int) -> type[MsaError]:
    """By a gRPC status's number."""
    return next((kind for kind in MsaError.__subclasses__() if kind.code.value[0] == code), MsaError)


def quoted(text: str, limit: int = 80) -> str:
    """Users' text, made safe for a one-line message."""
    return repr(text if len(text) <= limit else text[:limit] + "…")


def describe(error: BaseException) -> str:
    """Any exception as one line."""
    text = " ".join(str(error).splitlines())
    return text if isinstance(error, MsaError) else f"{type(error).__name__}: {text}"


def trace(error: BaseException) -> str:
    """For logs: where it was raised, without its message, which may quote a question or a document."""
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"


def reported(error: Exception, work: str) -> MsaError:
    """As a caller is told of it. Any but our own is a bug, and is logged."""
    if isinstance(error, MsaError):
        return error
    log.error("%s failed: %s", work, trace(error))
    return MsaError(describe(error))
