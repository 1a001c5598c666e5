"""The requests that a prefill node's calls have in its engine."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeAlias

from msa_core.engine.engine import Engine
from msa_core.engine.request import Output, Request, Token
from msa_core.runtime.tasks import running

# Gives a request's next output, or None when the work beside it has ended. It raises the request's failure.
NextOutput: TypeAlias = Callable[[], Awaitable[Output | None]]


class Prompts:
    def __init__(self, engine: Engine) -> None:
        self.requests: set[Request] = set()
        self._engine = engine

    @contextlib.asynccontextmanager
    async def running(self, request: Request, work: Callable[[], Awaitable[object]]) -> AsyncIterator[NextOutput]:
        """Runs the request, with `work` beside it. Its blocks are freed at its first token, however slow its caller."""
        outputs: asyncio.Queue[Output | None] = asyncio.Queue()

        def listen(output: Output) -> None:
            outputs.put_nowait(output)
            if isinstance(output, Token):
                self._engine.send(self._engine.core.remove, request)

        async def report() -> None:
            try:
                await work()
                outputs.put_nowait(None)
            except Exception as error:
                outputs.put_nowait(error)

        async def next_output() -> Output | None:
            if isinstance(output := await outputs.get(), Exception):
                raise output
            return output

        request.listener = listen
        self.requests.add(request)
        try:
            with self._engine.holding(request):
                async with running(report()):
                    yield next_output
        finally:
            self.requests.remove(request)
