"""Turns the calls that requests make in one turn of the event loop into one call for them all."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from msa_core.runtime.tasks import all_of
from msa_core.telemetry import tracing

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class _Group(Generic[Item, Result]):
    items: list[Item] = field(default_factory=list)
    waiters: list[asyncio.Future[Result]] = field(default_factory=list)
    traces: list[str] = field(default_factory=list)
    task: asyncio.Task[None] | None = None


class Coalescer(Generic[Item, Result]):
    """An engine reports a step's requests together, so a batch stays one call to each shard."""

    def __init__(self, name: str, call: Callable[[list[Item]], Awaitable[list[Result]]]) -> None:
        """`name` is that of the call's span."""
        self._name = name
        self._call = call
        self._open: dict[Hashable, _Group[Item, Result]] = {}

    async def submit(self, key: Hashable, item: Item) -> Result:
        """Items with equal keys share a call. It is cancelled when all of them are."""
        if key not in self._open:
            self._open[key] = _Group()
            self._open[key].task = asyncio.create_task(self._run(key))
        group = self._open[key]
        group.items.append(item)
        group.waiters.append(asyncio.get_running_loop().create_future())
        group.traces += tracing.PARENTS.get()
        try:
            return await group.waiters[-1]
        except asyncio.CancelledError:
            if group.task and group is not self._open.get(key) and all(w.cancelled() for w in group.waiters):
                group.task.cancel()
            raise

    async def _run(self, key: Hashable) -> None:
        group = self._open.pop(key)
        try:
            with tracing.span(self._name, tracing.parents_of(group.traces)):
                await self._answer(list(zip(group.items, group.waiters, strict=True)))
        finally:
            group.task = None

    async def _answer(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        """If the call fails, each item gets one of its own, so that only those fail that would have alone."""
        try:
            results = await self._call([item for item, _ in batch])
            for (_, waiter), result in zip(batch, results, strict=True):
                if not waiter.done():
                    waiter.set_result(result)
        except Exception as error:
            waiting = [(item, waiter) for item, waiter in batch if not waiter.done()]
            if len(batch) > 1:
                await all_of(self._answer([each]) for each in waiting)
            elif waiting:
                waiting[0][1].set_exception(error)
