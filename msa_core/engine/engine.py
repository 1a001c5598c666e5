"""An engine as its services see it, from the event loop.

Commands go to the engine's thread and are obeyed between two steps. Its outputs come back through each
request's listener. Neither side ever waits for the other.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar, TypeVarTuple

from msa_core.engine.core import EngineCore
from msa_core.engine.policy import Policy
from msa_core.engine.request import Request, ignore
from msa_core.errors import Unavailable, trace
from msa_core.runtime.worker import Worker

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_CATCH_UP_SECONDS = 0.2


class Engine:
    def __init__(self, core: EngineCore, policy: Policy, worker: Worker) -> None:
        # Only for commands to call, and for reading counters.
        self.core = core
        self.model = core.runner.model
        self.layout = core.runner.layout
        self.prefills = bool(self.layout.state_size)
        self.policy = policy
        self.worker = worker
        self._commands: list[Callable[[], None]] = []
        # Counts of commands, on the event loop and on the engine's thread.
        self._sent = 0
        self._obeyed = 0
        # On the engine's thread: a step is in the worker's queue.
        self._stepping = False

    @contextlib.contextmanager
    def holding(self, request: Request, parent: Request | None = None) -> Iterator[None]:
        """The request is queued, and then holds its blocks, for as long as the block runs."""
        self.send(self.core.add, request, parent)
        try:
            yield
        finally:
            request.listener = ignore
            self.send(self.core.remove, request)

    def send(self, command: Callable[[Request, *Arguments], None], request: Request, *arguments: *Arguments) -> None:
        """Has the engine's thread call one of the core's methods. If that fails, so does the request."""

        def obey() -> None:
            try:
                if self.worker.failure:
                    raise Unavailable(f"the node has failed: {self.worker.failure}")
                command(request, *arguments)
            except Exception as error:
                self.core.fail([request], error)

        self._queue(obey)

    def post(self, command: Callable[[], None]) -> None:
        """For a command whose request may have ended. It fails only with the whole node, so that is ignored."""

        def obey() -> None:
            with contextlib.suppress(Unavailable):
                command()

        self._queue(obey)

    async def call(self, command: Callable[[], Result]) -> Result:
        """After all that were sent before it."""
        future: Future[Result] = Future()

        def obey() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(command())
                except Exception as error:
                    future.set_exception(self.worker.explain(error))

        self._queue(obey)
        return await asyncio.wrap_future(future)

    async def settled(self) -> None:
        """Returns once the commands sent so far have been obeyed."""
        await self.call(lambda: None)

    async def catch_up(self) -> None:
        """As `settled`, but only for a moment, so that a report can count the calls that have just ended."""
        if self._sent != self._obeyed:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.settled(), _CATCH_UP_SECONDS)

    async def end_session(self, id: str) -> list[Hashable] | None:
        """Drops what only that session kept, and returns its keys. None if there is no such session."""
        return await self.call(partial(self.core.scheduler.pool.end_session, id))

    async def reset_cache(self) -> None:
        await self.call(self.core.scheduler.pool.reset)

    async def forget_banks(self, uuids: Iterable[str]) -> None:
        banks = set(uuids)
        await self.call(partial(self.core.scheduler.pool.forget_where, lambda key: key.bank in banks))

    def _queue(self, command: Callable[[], None]) -> None:
        """Those of one turn of the event loop go together, so that what arrives together is batched together."""
        if not self._commands:
            asyncio.get_running_loop().call_soon(self._post)
        self._commands.append(command)
        self._sent += 1

    def _post(self) -> None:
        commands, self._commands = self._commands, []
        self.worker.post(partial(self._obey, commands))

    def _obey(self, commands: list[Callable[[], None]]) -> None:
        for command in commands:
            command()
        self._obeyed += len(commands)
        self.core.outbox.flush()
        if not self._stepping:
            self._step()

    def _step(self) -> None:
        try:
            self._stepping = not self.worker.failure and self.core.step()
        except Exception as error:
            log.error("an engine's loop failed: %s", trace(error))
            self.worker.explain(error)
            self.worker.fail(f"its engine's loop has failed with {type(error).__name__}")
        if self.worker.failure:
            self._stepping = False
            self.core.fail(self.core.requests, Unavailable(f"the node has failed: {self.worker.failure}"))
        self.core.outbox.flush()
        if self._stepping:
            self.worker.post(self._step)
