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


@contextlib.asynccontextmanager
async def running(call: Coroutine[Any, Any, Result]) -> AsyncIterator["asyncio.Task[Result]"]:
    """Runs the call beside the block, and no longer."""
    task = asyncio.create_task(call)
    try:
        yield task
    finally:
        await cancel(task)


async def stream_of(items: Iterable[Result]) -> AsyncGenerator[Result, None]:
    for item in items:
        yield item
