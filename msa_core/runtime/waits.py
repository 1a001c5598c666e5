"""Waits that somebody else can end, on learning that what they wait for will never come."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from msa_core.errors import Unavailable


class Waits:
    def __init__(self) -> None:
        self._waits: set[asyncio.Timeout] = set()
        self._reason = ""

    def __len__(self) -> int:
        return len(self._waits)

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            if not wait.expired():
                raise
            raise Unavailable(self._reason) from None

    def give_up(self, reason: str) -> None:
        """Every block that is now running raises Unavailable."""
        self._reason = reason
        while self._waits:
            self._waits.pop().reschedule(0)
