"""Pulls a request's KV from a prefill node: at its start, and again whenever a preemption dropped it."""

from contextlib import aclosing

from msa_core.engine.engine import Engine
from msa_core.engine.request import NeedsKV, Request
from msa_core.errors import Unavailable
from msa_core.kv.keys import selections_of
from msa_core.proto import node
from msa_core.routing import pin_selections
from msa_core.rpc.peers import Peers
from msa_core.transport.tensors import TensorReader


class RemotePrefiller:
    def __init__(self, engine: Engine, peers: Peers) -> None:
        self._engine = engine
        self._peers = peers

    async def supply(self, request: Request, start: node.Start) -> "Handoff":
        request.remote = True
        return Handoff(request, start, self._engine, self._peers)


class Handoff:
    def __init__(self, request: Request, start: node.Start, engine: Engine, peers: Peers) -> None:
        self._request = request
        self._engine = engine
        self._address = start.prefill_address
        self._peers = peers
        decoding = request.decoding
        # The prefill node knows no rules and reports nothing. Otherwise a step here chooses the first token.
        self._takes_token = not (start.token_ids or decoding.rules or decoding.report)
        self._call = node.PrefillRequest(
            prompt=start.prompt,
            sampling=decoding.sampling.to_proto(),
            fingerprint=engine.model.fingerprint.to_proto(),
            block_size=engine.layout.block_size,
            int8=engine.layout.int8,
            prompt_logprobs=start.prompt_logprobs if start.HasField("prompt_logprobs") else None,
            urgency=start.urgency,
        )
        # What the prefill node said of the first prefill.
        self._first = node.Prefilled()

    async def run(self) -> None:
        while True:
            need = await self._request.needs.get()
            assert isinstance(need, NeedsKV)
            last = await self._pull(need)
            first_token = last.token.id if self._takes_token else None
            pin_selections(self._call.prompt, last.prefilled.round)
            selections = selections_of(self._call.prompt.memory.given)
            self._first = last.prefilled
            self._engine.send(self._engine.core.kv_arrived, self._request, need.epoch, selections, first_token)

    def describe(self, prefilled: node.Prefilled) -> None:
        self._first.queue_seconds += prefilled.queue_seconds
        self._first.room = prefilled.room
        prefilled.CopyFrom(self._first)
        # Any further prefill only computes the same KV again.
        self._takes_token = False
        self._call.prompt.ClearField("session")
        self._call.ClearField("prompt_logprobs")
        self._call.urgency.begun = True

    async def _pull(self, need: NeedsKV) -> node.PrefillResponse:
        """Takes the KV layer by layer. Returns the last message."""
        call = node.PrefillRequest(held_tokens=need.held_tokens)
        call.MergeFrom(self._call)
        call.prompt.token_ids.extend(need.token_ids)
        if call.prompt.HasField("memory"):
            call.prompt.memory.max_chunks = need.memory_slots

        reader = TensorReader()
        layers = 0
        last = node.PrefillResponse()
        async with aclosing(self._peers.prefill(self._address).prefill(call)) as messages:
            async for last in messages:
                for kv in reader.feed(last.frames):
                    self._engine.send(self._engine.core.take_kv, self._request, need.epoch, layers, kv)
                    layers += 1
        if layers < self._engine.layout.layers or not last.HasField("token"):
            raise Unavailable(f"the KV transfer from {self._address} ended after {layers} layers")
        self._engine.model.checkpoint.require_tokens([last.token.id])
        return last
