"""Refuses what a gateway has no room for, at once, so that it can finish what it has taken."""

import contextlib
import time
from collections.abc import Iterator

from msa_core.errors import Exhausted

_HINT_SECONDS = (0.1, 30.0)


class Admission:
    def __init__(self, what: str, limit: int) -> None:
        self.count = 0
        self._what = what
        self._limit = limit
        # A moving average of how long one takes.
        self._usual = 1.0

    @contextlib.contextmanager
    def admitting(self) -> Iterator[None]:
        if self.count >= self._limit:
            hint = min(max(self._usual / 2, _HINT_SECONDS[0]), _HINT_SECONDS[1])
            raise Exhausted(f"the gateway has {self.count} {self._what} under way, which is its limit", hint)
        self.count += 1
        began = time.monotonic()
        try:
            yield
        finally:
            self.count -= 1
            self._usual += (time.monotonic() - began - self._usual) / 16
