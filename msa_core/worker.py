"""The one thread of a process that touches tensors."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

import torch

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_QUIET_SECONDS = 0.02
_PATIENCE_SECONDS = 2.0


class Worker:
    """Runs jobs in the order given, off the event loop.

    One thread means that jobs never race, and that torch keeps one team of compute threads: a
    second team would fight the first for the same cores.
    """

    def __init__(self, threads: int | None = None) -> None:
        if threads:
            torch.set_num_threads(threads)
        self._executor = ThreadPoolExecutor(1, "msa-worker")
        self._running = 0
        self._last_active = 0.0

    async def run(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        self._running += 1
        try:
            return await self._submit(job, *arguments)
        finally:
            self._running -= 1
            self._last_active = time.monotonic()

    async def run_in_background(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Waits for a lull in the foreground jobs first, but not for long, so that neither starves."""
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while (now := time.monotonic()) < give_up:
            if not self._running and now - self._last_active >= _QUIET_SECONDS:
                break
            await asyncio.sleep(_QUIET_SECONDS)
        return await self._submit(job, *arguments)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    async def _submit(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        def call() -> Result:
            with torch.inference_mode():
                return job(*arguments)

        return await asyncio.get_running_loop().run_in_executor(self._executor, call)
