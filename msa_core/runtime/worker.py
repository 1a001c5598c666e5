"""The one thread of a process that touches tensors."""

import asyncio
import contextlib
import math
import queue
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar, TypeVarTuple

import torch

from msa_core.errors import MsaError, Unavailable
from msa_core.runtime.averages import TimeAverage

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# A request's jobs come with short gaps between them, in which the background had better not start.
_QUIET_SECONDS = 0.02
_PATIENCE_SECONDS = 0.5
# The thread gives up the interpreter's lock at every tensor operation. By default, a busy event loop would then keep
# it for 5 ms each time.
_SWITCH_SECONDS = 0.0002


class Worker:
    """Runs jobs in the order given, off the event loop.

    One thread means that jobs never race, and that torch keeps one team of compute threads: a
    second team would fight the first for the same cores.
    """

    def __init__(self, threads: int | None = None, stall_seconds: float = math.inf) -> None:
        if threads:
            torch.set_num_threads(threads)
        sys.setswitchinterval(_SWITCH_SECONDS)
        # How often background work has given way.
        self.yields = 0
        # Why it will never serve again, and what is told of that, from any thread.
        self.failure = ""
        self.on_failure: Callable[[], object] = lambda: None
        self._executor = ThreadPoolExecutor(1, "msa-worker")
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._devices: set[torch.device] = set()
        self._last_active = 0.0
        self._stall_seconds = stall_seconds
        # When the thread last showed progress, or None while it has no job.
        self._beat: float | None = None
        self._closed = False
        self._busy = TimeAverage()

    @property
    def busy_share(self) -> float:
        """Of the last seconds, from 0 to 1."""
        return self._busy.at(time.monotonic())

    @property
    def problem(self) -> str:
        """Why the nodes that share it can't serve, though their sockets may answer."""
        if (beat := self._beat) is not None and time.monotonic() - beat > self._stall_seconds:
            return f"a step has been running for more than {self._stall_seconds:g} s"
        return self.failure

    def watch(self, device: torch.device) -> None:
        """From now on, an unexpected error makes it check that this device still works."""
        if device.type == "cuda":
            self._devices.add(device)

    def fail(self, problem: str) -> None:
        if not self.failure:
            self.failure = problem
            self.on_failure()

    def explain(self, error: Exception) -> Exception:
        """What to tell a caller of a job's error.

        After a fatal CUDA error, such as an illegal access, every later call fails too. That ends the worker.
        """
        if not isinstance(error, MsaError | torch.OutOfMemoryError):
            for device in self._devices:
                try:
                    torch.cuda.synchronize(device)
                except RuntimeError as lasting:
                    self.fail(f"its device {device} has failed: {str(lasting).splitlines()[0]}")
        return Unavailable(f"the node has failed: {self.failure}") if self.failure else error

    def post(self, job: Callable[[], None]) -> None:
        """From any thread. The job must raise nothing."""
        self._jobs.put(job)
        with contextlib.suppress(RuntimeError):  # It has been closed.
            self._executor.submit(self._run_next, 0.0)

    async def run(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        future: Future[Result] = Future()
        self.post(partial(self._settle, future, partial(job, *arguments)))
        return await asyncio.wrap_future(future)

    async def run_in_background(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """A long job, which should call `pause` as it goes."""

        def call() -> Result:
            self.pause()
            try:
                with torch.inference_mode():
                    return job(*arguments)
            except Exception as error:
                raise self.explain(error) from None
            finally:
                self._rest()

        return await asyncio.wrap_future(self._executor.submit(call))

    def pause(self) -> None:
        """Within a background job: runs the other jobs until there is a lull, or it has waited long enough."""
        self._rest()
        give_up, ran = time.monotonic() + _PATIENCE_SECONDS, False
        while (now := time.monotonic()) < give_up and self._run_next(self._last_active + _QUIET_SECONDS - now):
            ran = True
        self.yields += ran
        self._beat = time.monotonic()

    def close(self) -> None:
        self._closed = True
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _run_next(self, wait: float) -> bool:
        """False if no job came within `wait` seconds."""
        try:
            job = self._jobs.get(timeout=wait) if wait > 0 else self._jobs.get_nowait()
        except queue.Empty:
            return False
        if self._closed:
            return False
        self._beat = time.monotonic()
        with torch.inference_mode():
            job()
        self._rest()
        self._last_active = time.monotonic()
        return True

    def _rest(self) -> None:
        """Ends a stretch of work."""
        if self._beat is not None:
            self._busy.add(1.0, self._beat, time.monotonic())
        self._beat = None

    def _settle(self, future: "Future[Result]", job: Callable[[], Result]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(self.explain(error))
