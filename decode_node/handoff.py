"""Pulls a request's KV from a prefill node: at its start, and again whenever a preemption dropped it."""

import time
from collections import OrderedDict
from contextlib import aclosing

from decode_node.engine import Engine, Request
from msa_core.caching.keys import selections_of
from msa_core.errors import Unavailable
from msa_core.model.loader import Model
from msa_core.proto import node
from msa_core.routing import pin_selections
from msa_core.rpc.peers import Peers
from msa_core.rpc.tensors import TensorReader

_SIZES_KEPT = 1 << 16


class Handoff:
    def __init__(self, model: Model, engine: Engine, peers: Peers) -> None:
        self._model = model
        self._engine = engine
        self._peers = peers
        # By bank: the slots that recent selections took. Without that, their cached blocks can't be named.
        self._sizes: OrderedDict[tuple[str, tuple[int, bytes]], int] = OrderedDict()

    def prepare(self, request: Request, prompt: node.Prompt) -> None:
        """Tells the sequence its selections, if they are known before it is prefilled."""
        if prompt.memory.given:
            uuid = prompt.memory.bank.uuid
            request.sequence.keys.select(selections_of(prompt.memory.given), lambda key: self._sizes.get((uuid, key)))

    async def supply(self, request: Request, start: node.Start) -> None:
        """Runs for the request's whole life."""
        prompt = node.Prompt()
        prompt.CopyFrom(start.prompt)
        call = node.PrefillRequest(prompt=prompt, urgency=start.urgency, return_logits=start.return_logits)
        began = time.perf_counter()
        await request.admitted.wait()
        waited = time.perf_counter() - began
        last = await self._pull(request, start.prefill_address, call)
        last.prefilled.queue_seconds += waited
        self._model.checkpoint.require_tokens([last.token.id])
        self._learn(request, prompt, last.prefilled)
        request.outbox.put_nowait(node.GenerateResponse(prefilled=last.prefilled))
        self._engine.arrived(request)
        self._engine.emit(request, [last.token])

        pin_selections(prompt, last.prefilled.round)
        prompt.ClearField("session")
        while True:
            call = node.PrefillRequest(prompt=prompt, urgency=start.urgency)
            call.urgency.begun = True
            await self._pull(request, start.prefill_address, call)
            self._engine.arrived(request)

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
            self._sizes[prompt.memory.bank.uuid, key] = size
            self._sizes.move_to_end((prompt.memory.bank.uuid, key))
        while len(self._sizes) > _SIZES_KEPT:
            self._sizes.popitem(last=False)
