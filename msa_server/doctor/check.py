"""One check, and what became of it."""

from collections.abc import Callable
from dataclasses import dataclass

from msa_core.errors import MsaError, describe

_CAUSE_CHARACTERS = 500


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    # What was found. For a failure, its cause and then its remedy.
    detail: str


class Failure(MsaError):
    """Its message already gives the remedy."""


def run_check(name: str, check: Callable[[], str], remedy: str) -> Check:
    """`check` returns what it found. `remedy` follows the message of any error but a Failure."""
    try:
        return Check(name, True, check())
    except Exception as error:
        return failed(name, error, remedy)


def failed(name: str, error: Exception, remedy: str) -> Check:
    if isinstance(error, Failure):
        return Check(name, False, str(error))
    cause = " ".join(describe(error).split())
    if len(cause) > _CAUSE_CHARACTERS:
        # A compiler's message ends with what went wrong.
        cause = f"{cause[: _CAUSE_CHARACTERS // 2]} … {cause[-_CAUSE_CHARACTERS // 2 :]}"
    return Check(name, False, f"{cause.rstrip('.')}. {remedy}")
