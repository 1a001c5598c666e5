"""Lets work that can wait stand back, for a bounded time, while work that can't is under way."""

import asyncio
import contextlib
from collections.abc import Iterator


class Precedence:
    def __init__(self) -> None:
        self._urgent = 0
        self._calm = asyncio.Event()

    @contextlib.contextmanager
    def urgent(self) -> Iterator[None]:
        self._urgent += 1
        self._calm.clear()
        try:
            yield
        finally:
            self._urgent -= 1
            if not self._urgent:
                self._calm.set()

    async def give_way(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._urgent:
                    await self._calm.wait()
