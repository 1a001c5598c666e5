"""Streams that all decode at once, for measuring steady steps."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from msa_core.proto import api
from msa_server.services import Api

# Tokens that every stream has had before steps count as steady.
_SETTLING_TOKENS = 3


class Streams:
    def __init__(self, client: Api, requests: Sequence[api.GenerateRequest]) -> None:
        self.tokens = [0] * len(requests)
        self._client = client
        self._changed = asyncio.Event()
        self._tasks = [asyncio.create_task(self._read(index, request)) for index, request in enumerate(requests)]

    async def advance(self, tokens: int) -> None:
        """Returns when the slowest stream has had so many more."""
        goal = min(self.tokens) + tokens
        while min(self.tokens) < goal:
            self._changed.clear()
            await self._changed.wait()
            for task in self._tasks:
                if task.done():
                    raise task.exception() or RuntimeError("a stream ended before the measurement did")

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _read(self, index: int, request: api.GenerateRequest) -> None:
        try:
            async with contextlib.aclosing(self._client.generate(request)) as events:
                async for event in events:
                    self.tokens[index] += len(event.delta.token_ids)
                    self._changed.set()
        finally:
            self._changed.set()


@contextlib.asynccontextmanager
async def steady_streams(client: Api, requests: Sequence[api.GenerateRequest]) -> AsyncIterator[Streams]:
    """Yields when every prompt has been prefilled, and cancels the streams afterwards."""
    async with contextlib.aclosing(Streams(client, requests)) as streams:
        await streams.advance(_SETTLING_TOKENS)
        yield streams
