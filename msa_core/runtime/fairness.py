"""Lets callers take turns, so that one with many requests open delays another no more than one with a few."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Hashable
from contextvars import ContextVar

# On a gateway, whom the current call is for: its key, or else its connection. Empty for the gateway's own work.
CALLER = ContextVar("caller", default="")
# A caller is heavy with more than so many times the requests of the one that has the fewest.
CROWD = 4


class FairQueue:
    """A semaphore whose free slots go round the callers that wait, and to each caller's waits in order."""

    def __init__(self, slots: int) -> None:
        self._free = slots
        # The first caller is next.
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}

    @contextlib.asynccontextmanager
    async def turn(self, caller: Hashable) -> AsyncIterator[None]:
        if self._free:
            self._free -= 1
        else:
            await self._wait(caller)
        try:
            yield
        finally:
            self._pass_on(caller)

    async def _wait(self, caller: Hashable) -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(caller, deque()).append(granted)
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self._pass_on(caller)
            raise

    def _pass_on(self, last: Hashable) -> None:
        if last in self._waiting:
            self._waiting[last] = self._waiting.pop(last)
        while self._waiting:
            caller = next(iter(self._waiting))
            waits = self._waiting.pop(caller)
            granted = waits.popleft()
            if waits:
                self._waiting[caller] = waits
            if not granted.cancelled():
                granted.set_result(None)
                return
        self._free += 1
