"""One time limit for each of many short waits, without the cost of a timer for each."""

import asyncio
from collections.abc import Callable


class Watchdog:
    """Calls `on_expiry` when one `with` block has run for `seconds`. It must be closed after the last."""

    def __init__(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._seconds = seconds
        self._on_expiry = on_expiry
        self._loop = asyncio.get_running_loop()
        # None between blocks.
        self._deadline: float | None = None
        # It may have been set for an earlier block, and so be early.
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        self._deadline = self._loop.time() + self._seconds
        if self._timer is None:
            self._set_timer(self._deadline)

    def __exit__(self, *_: object) -> None:
        self._deadline = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _set_timer(self, deadline: float) -> None:
        self._timer = self._loop.call_at(deadline, self._check, deadline)

    def _check(self, deadline: float) -> None:
        self._timer = None
        if self._deadline == deadline:
            self._on_expiry()
        elif self._deadline is not None:
            self._set_timer(self._deadline)
