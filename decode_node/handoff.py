"""Pulls a request's KV from a prefill node: at its start, and again whenever a preemption dropped it."""

import time
from contextlib import aclosing

from decode_node.engine import Engine
from decode_node.request import Request
from msa_core.errors import Unavailable
from msa_core.kv.keys import selections_of
from msa_core.models.loader import Model
from msa_core.proto import api, node
from msa_core.routing import pin_selections
from msa_core.rpc.peers import Peers
from msa_core.runtime.recent import Recent
from msa_core.transport.tensors import TensorReader

_SIZES_KEPT = 1 << 16


class Handoff:
    def __init__(self, model: Model, engine: Engine, peers: Peers) -> None:
        self._model = model
        self._engine = engine
        self._peers = peers
        # By bank: the slots that recent selections took. Without that, their cached blocks can't be named.
        self._sizes: Recent[tuple[str, tuple[int, bytes]], int] = Recent(_SIZES_KEPT)

    def prepare(self, request: Request, prompt: node.Prompt) -> None:
        """Tells the sequence its selections, if they are known before it is prefilled."""
        if prompt.memory.given:
            uuid = prompt.memory.bank.uuid
            request.sequence.keys.select(selections_of(prompt.memory.given), lambda key: self._sizes.get((uuid, key)))

    async def supply(self, request: Request, start: node.Start, forked: bool) -> None:
        """Runs for the request's whole life."""
        prompt = node.Prompt()
        prompt.CopyFrom(start.prompt)
        if not forked:
            pin_selections(prompt, await self._begin(request, start))
        prompt.ClearField("session")
        while True:
            call = node.PrefillRequest(prompt=prompt, urgency=start.urgency)
            call.urgency.begun = True
            await self._pull(request, start.prefill_address, call)
            self._engine.arrived(request)

    async def _begin(self, request: Request, start: node.Start) -> api.Round:
        scored = start.prompt_logprobs if start.HasField("prompt_logprobs") else None
        call = node.PrefillRequest(prompt=start.prompt, urgency=start.urgency, prompt_logprobs=scored)
        began = time.perf_counter()
        await request.admitted.wait()
        waited = time.perf_counter() - began
        last, first = await self._pull(request, start.prefill_address, call), None
        last.prefilled.queue_seconds += waited
        if not start.token_ids:
            self._model.checkpoint.require_tokens([last.token.id])
            first = (
                await self._engine.first_token(request, last.state) if request.rules or request.report else last.token
            )
            request.state = last.state
        self._learn(request, start.prompt, last.prefilled)
        self._engine.begin(request, last.prefilled, first)
        return last.prefilled.round

    async def _pull(self, request: Request, address: str, call: node.PrefillRequest) -> node.PrefillResponse:
        """Once the request has blocks, takes its KV layer by layer. Returns the last message."""
        await request.admitted.wait()
        request.admitted.clear()
        sequence, pool = request.sequence, self._engine.pool
        call.prompt.token_ids.extend(sequence.tokens[: sequence.computed])
        call.sampling.CopyFrom(request.sampling.to_proto())
        call.fingerprint.CopyFrom(self._model.fingerprint.to_proto())
        call.block_size, call.int8 = pool.block_size, pool.quantized
        call.held_slots.extend(blocks * pool.block_size for blocks in sequence.published)

        reader, layers, last = TensorReader(), 0, node.PrefillResponse()
        async with aclosing(self._peers.prefill(address).prefill(call)) as messages:
            async for last in messages:
                for kv in reader.feed(last.frames):
                    self._engine.receive(request, layers, kv)
                    layers += 1
        if layers < self._model.checkpoint.depth or not last.HasField("token"):
            raise Unavailable(f"the KV transfer from {address} ended after {layers} layers")
        return last

    def _learn(self, request: Request, prompt: node.Prompt, prefilled: node.Prefilled) -> None:
        keys = request.sequence.keys
        keys.select(selections_of(prefilled.round.selections), lambda _: None)
        for key, size in keys.measure(request.sequence.context).items():
            self._sizes.put((prompt.memory.bank.uuid, key), size)
