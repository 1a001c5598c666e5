"""The Prefill call: runs a prompt for a decode node, whose ranks pull each layer's KV from this node's."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from msa_core.checkpoint.fingerprint import Fingerprint, require_block_size
from msa_core.engine.engine import Engine
from msa_core.engine.request import Prefilled, Request, Token
from msa_core.engine.wire import prefilled_message, read_request
from msa_core.errors import InvalidArgument
from msa_core.handoff.exporter import Exporter
from msa_core.proto import node
from msa_core.rpc.services import Stream
from msa_core.sampling.decoding import Decoding
from msa_core.sampling.params import Sampling, Stopping
from msa_core.transport.sender import Sender
from prefill_node.prompts import LocalPrefiller, LocalSupply
from prefill_node.running import NextOutput, Prompts
from prefill_node.wire import read_destination, read_held_tokens, turn_message

# How long a prompt's place is kept while its decode node looks for blocks.
_PLACE_KEPT_SECONDS = 0.05


class Handoffs:
    def __init__(self, engine: Engine, prefiller: LocalPrefiller, prompts: Prompts, sender: Sender) -> None:
        self._engine = engine
        self._model = engine.model
        self._prefiller = prefiller
        self._prompts = prompts
        self._seconds = sender.options.seconds
        runner = engine.core.runner
        self._exporter = runner.exporter = Exporter(engine.model.group, runner.cache, sender)

    async def serve(self, messages: AsyncIterator[node.PrefillRequest]) -> Stream[node.PrefillResponse]:
        first = await anext(messages, None)
        if first is None:
            raise InvalidArgument("Prefill must begin with a prompt")
        request = self._read(first)
        destination = request.destination = read_destination(first)
        supply = await self._prefiller.supply(request, first)
        try:
            async with self._prompts.running(request, supply.run) as next_output:
                if request.parked:
                    await next_output()  # Its call.
                yield node.PrefillResponse(turn=turn_message(destination, self._model.group))
                if request.parked:
                    await self._await_reservation(request, messages)
                last = await _outcome(next_output, supply)
            yield last
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._seconds):
                    await anext(messages, None)
        finally:
            self._engine.post(partial(self._exporter.withdraw, destination.handoff, len(destination.parts)))

    def _read(self, message: node.PrefillRequest) -> Request:
        parties = ("the prefill node", "the decode node")
        self._model.fingerprint.require(Fingerprint.from_proto(message.fingerprint), *parties)
        require_block_size(self._model.attention.block_size, message.block_size, *parties)
        request = read_request(message.prompt, self._engine, message.urgency, Stopping(1))
        request.decoding = Decoding(Sampling.from_proto(message.sampling))
        request.parked = not message.HasField("reservation")
        request.held_there = read_held_tokens(message.reservation, self._engine.layout.layers, request.prompt.length)
        return request

    async def _await_reservation(self, request: Request, messages: AsyncIterator[node.PrefillRequest]) -> None:
        engine = self._engine
        lobby = engine.core.scheduler.lobby
        timer = asyncio.get_running_loop().call_later(_PLACE_KEPT_SECONDS, engine.send, lobby.pass_over, request)
        try:
            message = await anext(messages, None)
        finally:
            timer.cancel()
        if message is None or not message.HasField("reservation"):
            raise InvalidArgument("a reservation must follow the prompt's turn")
        # The engine reads it only once the request has left the lobby.
        request.held_there = read_held_tokens(message.reservation, engine.layout.layers, request.prompt.length)
        engine.send(engine.core.unpark, request)


async def _outcome(next_output: NextOutput, supply: LocalSupply) -> node.PrefillResponse:
    last = node.PrefillResponse()
    while not isinstance(output := await next_output(), Token):
        assert isinstance(output, Prefilled)
        last.prefilled.CopyFrom(prefilled_message(output))
        last.memory_slots[:] = output.memory_slots
        supply.describe(last.prefilled)
    last.token.CopyFrom(node.Token(id=output.id))
    return last
