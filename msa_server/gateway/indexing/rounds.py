"""A background loop that callers can wake and wait on."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from msa_core.runtime.tasks import first_of
from msa_server.gateway.indexing.trouble import Trouble

log = logging.getLogger(__name__)

IDLE_SECONDS = 1.0
# A round looks at every bank, so with many it rests for longer.
_BANKS_PER_SECOND = 250
# While somebody waits, for work that another gateway or another loop is doing.
WATCHED_SECONDS = 0.1


class Rounds:
    def __init__(self, work: Callable[[], Awaitable[bool]]) -> None:
        """`work` returns True to be run again at once."""
        self.trouble = Trouble()
        self._idle_seconds = IDLE_SECONDS
        self._work = work
        self._wake = asyncio.Event()
        self._news = asyncio.Event()
        self._watched = asyncio.Event()

    def pace(self, banks: int) -> None:
        self._idle_seconds = max(IDLE_SECONDS, banks / _BANKS_PER_SECOND)

    def wake(self) -> None:
        self._wake.set()

    def notify(self) -> None:
        """Lets the waiters look before the round ends."""
        self._news.set()
        self._news = asyncio.Event()

    async def next(self) -> None:
        """Until there may be news."""
        self._watched.set()
        await self._news.wait()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            busy, earlier = False, str(self.trouble)
            with self.trouble.noting():
                busy = await self._work()
            if self.trouble.error and str(self.trouble) != earlier:
                log.warning("%s", self.trouble)
            self._watched.clear()
            self.notify()
            if not busy:
                await self._rest()

    async def _rest(self) -> None:
        async def watched() -> None:
            await self._watched.wait()
            await asyncio.sleep(WATCHED_SECONDS)

        if not self._wake.is_set():
            await first_of([self._wake.wait(), watched(), asyncio.sleep(self._idle_seconds)])
