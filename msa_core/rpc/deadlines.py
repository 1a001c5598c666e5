"""The deadline of the current public call, on both of its ends.

A server only sees that its call was cancelled. By the time, it can tell a deadline from a caller that has left.
"""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar

# By `time.monotonic`.
_DEADLINE: ContextVar[float | None] = ContextVar("deadline", default=None)
# The two ends' timers differ by the time that the request was under way, and by gRPC's rounding.
_SLACK_SECONDS = 0.05
_SLACK_SHARE = 0.01


@contextlib.contextmanager
def within(seconds: float) -> Iterator[None]:
    """For the calls that a client makes in the block."""
    earlier = _DEADLINE.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _DEADLINE.reset(earlier)


def received(seconds: float | None) -> None:
    """For the whole of a server's task."""
    _DEADLINE.set(None if seconds is None else time.monotonic() + seconds * (1 - _SLACK_SHARE) - _SLACK_SECONDS)


def seconds_left() -> float | None:
    deadline = _DEADLINE.get()
    return None if deadline is None else deadline - time.monotonic()


def has_passed() -> bool:
    left = seconds_left()
    return left is not None and left <= 0
