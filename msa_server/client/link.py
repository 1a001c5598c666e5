"""A client's hold on its gateway: opened by the first call, and with a deadline on each."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from msa_core.errors import DeadlineExceeded, Unavailable
from msa_core.rpc import deadlines
from msa_core.rpc.services import Stream
from msa_server.services import Api

Item = TypeVar("Item")


class Link:
    def __init__(
        self,
        opening: Callable[[], contextlib.AbstractAsyncContextManager[Api]],
        timeout: float | None = None,
        attempts: int = 1,
    ) -> None:
        self.attempts = attempts
        self._opening = opening
        self._timeout = timeout
        self._gateway: Api | None = None
        self._closed = False
        self._changing = asyncio.Lock()
        self._stack = contextlib.AsyncExitStack()

    async def open(self) -> Api:
        """Loading a model counts against no call's timeout."""
        async with self._changing:
            if self._closed:
                raise Unavailable("the client is closed")
            if self._gateway is None:
                self._gateway = await self._stack.enter_async_context(self._opening())
            return self._gateway

    async def close(self) -> None:
        async with self._changing:
            self._closed, self._gateway = True, None
            await self._stack.aclose()

    @contextlib.asynccontextmanager
    async def calling(self, timeout: float | None, began: float | None = None) -> AsyncIterator[Api]:
        gateway, seconds = await self.open(), self._timeout if timeout is None else timeout
        spent = 0.0 if began is None else asyncio.get_running_loop().time() - began
        left = None if seconds is None else seconds - spent
        try:
            async with asyncio.timeout(left) as deadline:
                with deadlines.within(left) if left is not None else contextlib.nullcontext():
                    yield gateway
        except TimeoutError:
            if not deadline.expired():
                raise
            raise DeadlineExceeded(f"the call took more than its timeout of {seconds:g} s") from None

    async def streaming(self, call: Callable[[Api], Stream[Item]], timeout: float | None) -> Stream[Item]:
        """The deadline is armed only while we wait, since it would otherwise cancel the caller's own code."""
        async with contextlib.aclosing(call(await self.open())) as items:
            began = asyncio.get_running_loop().time()
            while True:
                async with self.calling(timeout, began):
                    item = await anext(items, None)
                if item is None:
                    return
                yield item
