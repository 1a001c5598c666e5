"""Refuses what a gateway has no room for, at once, so that it can finish what it has taken."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator

from msa_core.errors import Exhausted
from msa_core.runtime.fairness import CALLER

_HINT_SECONDS = (0.1, 30.0)
# While one caller fills the gateway, others may exceed its limit by this share. That caller then gets no place
# until the count is below the limit again.
_OVERDRAFT = 0.25


class Admission:
    def __init__(self, what: str, limit: int) -> None:
        self.count = 0
        self._what = what
        self._limit = limit
        self.by_caller: Counter[str] = Counter()
        # A moving average of how long one takes.
        self._usual = 1.0

    @contextlib.contextmanager
    def admitting(self) -> Iterator[None]:
        caller = CALLER.get()
        if self.count >= self._limit and not self._is_crowded_out(caller):
            hint = min(max(self._usual / 2, _HINT_SECONDS[0]), _HINT_SECONDS[1])
            raise Exhausted(f"the gateway has {self.count} {self._what} under way, which is its limit", hint)
        self.count += 1
        self.by_caller[caller] += 1
        began = time.monotonic()
        try:
            yield
        finally:
            self.count -= 1
            self.by_caller[caller] -= 1
            if not self.by_caller[caller]:
                del self.by_caller[caller]
            self._usual += (time.monotonic() - began - self._usual) / 16

    def _is_crowded_out(self, caller: str) -> bool:
        has_few = 2 * (self.by_caller[caller] + 1) <= max(self.by_caller.values(), default=0)
        return has_few and self.count < self._limit + math.ceil(_OVERDRAFT * self._limit)
