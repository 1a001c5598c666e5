"""One Generate call: its requests in the engine, their way to the gateway, and the gateway's commands."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from decode_node.beams.group import BeamGroup
from decode_node.beams.search import BeamSearch
from decode_node.feeds import Sender
from decode_node.wire import beams_message, token_message
from msa_core.engine.engine import Engine
from msa_core.engine.request import Delayed, Output, Prefilled, Request, Rewound, Token, ignore
from msa_core.engine.supply import Supply
from msa_core.engine.wire import prefilled_message
from msa_core.errors import InvalidArgument
from msa_core.proto import node
from msa_core.runtime.tasks import running
from msa_core.sampling.params import Stopping


class Generation:
    def __init__(self, engine: Engine, supplies: dict[Request, Supply], sender: Sender) -> None:
        """There is one request, or one for each beam."""
        self._engine = engine
        self._supplies = supplies
        self._request = next(iter(supplies))
        self._sender = sender
        self._prefilled = asyncio.Event()
        # The call ends with a failure, or once it has finished and the caller has closed its side.
        self._ended: asyncio.Queue[Exception | None] = asyncio.Queue()
        self._finished = False
        self._closed = False
        self._rewinds_in_flight = 0

    def search_beams(self, search: BeamSearch) -> None:
        loop = asyncio.get_running_loop()

        def on_step() -> None:
            self._engine.core.outbox.flush()  # Prefilled goes first.
            loop.call_soon_threadsafe(self._beams_advanced, None if search.running else search)

        BeamGroup(search, list(self._supplies), self._engine.core.scheduler, on_step)

    @contextlib.asynccontextmanager
    async def running(
        self, parent: Request | None, commands: AsyncIterator[node.GenerateRequest]
    ) -> AsyncIterator[None]:
        """Its requests hold their blocks for as long as the block runs."""
        async with contextlib.AsyncExitStack() as stack:
            for request in self._supplies:
                request.listener = self._listen
                stack.enter_context(self._engine.holding(request, parent if request is self._request else None))
            for supply in self._supplies.values():
                await stack.enter_async_context(running(self._reporting(supply.run)))
            await stack.enter_async_context(running(self._reporting(partial(self._obey, commands))))
            yield

    async def wait(self) -> None:
        if failure := await self._ended.get():
            raise failure

    def _listen(self, output: Output) -> None:
        match output:
            case Token(token_id, None, None):
                self._sender.send_token_id(token_id)
            case Token():
                self._sender.send(node.Event(token=token_message(output)))
                self._set_finished(output.finish is not None)
            case Prefilled():
                message = prefilled_message(output)
                self._supplies[self._request].describe(message)
                self._sender.send(node.Event(prefilled=message))
                self._prefilled.set()
            case Rewound(full):
                self._sender.send(node.Event(rewound=node.Rewound(full=full)))
                self._rewinds_in_flight -= 1
                self._set_finished(full)
            case Delayed():
                self._sender.send(node.Event(delayed=node.Delayed(**output._asdict())))
            case Exception():
                self._ended.put_nowait(output)

    def _beams_advanced(self, ended: BeamSearch | None) -> None:
        if self._request.listener is ignore:  # The call has ended.
            return
        self._sender.send(
            node.Event(beams=beams_message(ended.finished)) if ended else node.Event(beam_step=node.BeamStep())
        )
        self._set_finished(ended is not None)

    def _set_finished(self, finished: bool) -> None:
        self._finished = finished
        if finished and self._closed and not self._rewinds_in_flight:
            self._ended.put_nowait(None)

    async def _obey(self, commands: AsyncIterator[node.GenerateRequest]) -> None:
        """Applies rewinds until the caller closes its side."""
        async for command in commands:
            if not command.HasField("rewind") or self._request.steer:
                raise InvalidArgument("only a Rewind can follow the Start, and not in a beam search")
            token_ids = list(command.rewind.token_ids)
            self._engine.model.checkpoint.require_tokens(token_ids)
            stopping = Stopping.from_proto(command.rewind.stopping)
            await self._prefilled.wait()
            self._rewinds_in_flight += 1
            self._engine.send(self._engine.core.rewind, self._request, command.rewind.keep, token_ids, stopping)
        self._closed = True
        self._set_finished(self._finished)

    async def _reporting(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            self._ended.put_nowait(error)
