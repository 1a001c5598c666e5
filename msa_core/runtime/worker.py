"""The one thread of a process that touches tensors."""

import asyncio
import logging
import math
import queue
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar, TypeVarTuple

import torch

from msa_core.errors import trace
from msa_core.runtime.precedence import Precedence

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# A request's jobs come with short gaps between them, in which the background had better not start.
_QUIET_SECONDS = 0.02
_PATIENCE_SECONDS = 0.5


class Worker:
    """Runs jobs in the order given, off the event loop.

    One thread means that jobs never race, and that torch keeps one team of compute threads: a
    second team would fight the first for the same cores.
    """

    def __init__(self, threads: int | None = None, stall_seconds: float = math.inf) -> None:
        if threads:
            torch.set_num_threads(threads)
        # How often background work has given way.
        self.yields = 0
        # Of prompts over decode steps, where a policy asks for it.
        self.prompts = Precedence()
        self._executor = ThreadPoolExecutor(1, "msa-worker")
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._last_active = 0.0
        self._stall_seconds = stall_seconds
        # When the thread last showed progress, or None while it has no job.
        self._beat: float | None = None
        self._failure = ""

    @property
    def problem(self) -> str:
        """Why the nodes that share it can't serve, though their sockets may answer."""
        if (beat := self._beat) is not None and time.monotonic() - beat > self._stall_seconds:
            return f"a step has been running for more than {self._stall_seconds:g} s"
        return self._failure

    async def tending(self, loop: Coroutine[Any, Any, None]) -> None:
        """Runs an engine's loop, which should never end."""
        try:
            await loop
        except Exception as error:
            log.error("an engine's loop failed: %s", trace(error))
            self._failure = f"its engine's loop has failed with {type(error).__name__}"

    async def run(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        future: Future[Result] = Future()
        self._jobs.put((future, lambda: job(*arguments)))
        self._executor.submit(self._run_next, 0.0)
        return await asyncio.wrap_future(future)

    async def run_in_background(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """A long job, which should call `pause` as it goes."""

        def call() -> Result:
            self.pause()
            try:
                with torch.inference_mode():
                    return job(*arguments)
            finally:
                self._beat = None

        return await asyncio.wrap_future(self._executor.submit(call))

    def pause(self) -> None:
        """Within a background job: runs the other jobs until there is a lull, or it has waited long enough."""
        give_up, ran = time.monotonic() + _PATIENCE_SECONDS, False
        while (now := time.monotonic()) < give_up and self._run_next(self._last_active + _QUIET_SECONDS - now):
            ran = True
        self.yields += ran
        self._beat = time.monotonic()

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _run_next(self, wait: float) -> bool:
        """False if no job came within `wait` seconds."""
        try:
            future, job = self._jobs.get(timeout=wait) if wait > 0 else self._jobs.get_nowait()
        except queue.Empty:
            return False
        self._beat = time.monotonic()
        if future.set_running_or_notify_cancel():
            try:
                with torch.inference_mode():
                    future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
        self._last_active, self._beat = time.monotonic(), None
        return True
