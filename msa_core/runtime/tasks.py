"""Structured concurrency whose failures keep their type."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterable
from typing import Any, TypeVar

Result = TypeVar("Result")


async def all_of(calls: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Runs the calls at once. The first failure cancels the rest and is raised as it is."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def first_of(calls: Iterable[Coroutine[Any, Any, Result]]) -> Result:
    """The outcome of whichever ends first. The rest are cancelled."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        await cancel(*tasks)


async def any_of(calls: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Runs every call to its end, and gives the successes. Raises the first failure if there are only failures."""
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    results = [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]
    if outcomes and not results and isinstance(outcomes[0], BaseException):
        raise outcomes[0]
    return results


async def cancel(*tasks: "asyncio.Task[Any]") -> None:
    """Cancels the tasks and waits until they have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def to_the_end(call: Coroutine[Any, Any, Result]) -> Result:
    """A cancellation doesn't stop the call, and takes effect only once it has ended."""
    task = asyncio.create_task(call)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        ended = asyncio.gather(task, return_exceptions=True)
        while not ended.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.shield(ended)
        raise


async def queued(queue: "asyncio.Queue[Result | None]") -> AsyncGenerator[Result, None]:
    """What is put into the queue, up to a None."""
    while (item := await queue.get()) is not None:
        yield item


@contextlib.asynccontextmanager
async def running(call: Coroutine[Any, Any, Result]) -> AsyncIterator["asyncio.Task[Result]"]:
    """Runs the call beside the block, and no longer."""
    task = asyncio.create_task(call)
    try:
        yield task
    finally:
        await cancel(task)


async def merged(streams: Iterable[AsyncGenerator[Result, None]]) -> AsyncGenerator[Result, None]:
    """The items of several streams, as they come. None runs far ahead of the reader, and the first failure ends all."""
    arrived: asyncio.Queue[list[Result] | Exception] = asyncio.Queue(1)

    async def pump(stream: AsyncGenerator[Result, None]) -> None:
        async with contextlib.aclosing(stream):
            async for item in stream:
                await arrived.put([item])

    async def pump_all() -> None:
        try:
            await all_of(map(pump, streams))
            await arrived.put([])
        except Exception as error:
            await arrived.put(error)

    async with running(pump_all()):
        while entry := await arrived.get():
            if isinstance(entry, Exception):
                raise entry
            yield entry[0]


async def stream_of(items: Iterable[Result]) -> AsyncGenerator[Result, None]:
    for item in items:
        yield item
