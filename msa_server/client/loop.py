"""Runs coroutines for code that isn't asynchronous, on a thread that the process shares.

The caller's own thread won't do: in a notebook it has a running loop already.
"""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")

_starting = threading.RLock()


def run(call: Coroutine[Any, Any, Result]) -> Result:
    """Ctrl-C cancels the call."""
    future = asyncio.run_coroutine_threadsafe(call, _loop())
    try:
        return future.result()
    finally:
        future.cancel()


def start(call: Coroutine[Any, Any, object]) -> None:
    """For finalizers, which may run on the loop's own thread and so mustn't wait."""
    asyncio.run_coroutine_threadsafe(call, _loop())


def iterate(items: AsyncGenerator[Result, None]) -> Generator[Result, None, None]:
    # After Ctrl-C, the step that was cancelled has to unwind before the stream can be closed.
    turn = asyncio.Lock()

    async def step() -> Result | None:
        async with turn:
            return await anext(items, None)

    async def close() -> None:
        async with turn:
            await items.aclose()

    try:
        while (item := run(step())) is not None:
            yield item
    finally:
        start(close())


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _loop_of(os.getpid())


@cache
def _loop_of(_process: int) -> asyncio.AbstractEventLoop:
    """A forked child has none of its parent's threads."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="msa-client", daemon=True).start()
    return loop
