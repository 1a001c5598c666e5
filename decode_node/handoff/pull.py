"""Pulls a request's KV from a prefill node: at its start, and again whenever a preemption dropped it."""

import asyncio
import time
from contextlib import aclosing
from typing import Any

from decode_node.handoff.loads import Load, Loads
from msa_core.engine.engine import Engine
from msa_core.engine.request import NeedsKV, NeedsTurn, Request
from msa_core.engine.wire import part_message, read_part
from msa_core.errors import Unavailable
from msa_core.handoff.importer import Source
from msa_core.kv.keys import selections_of
from msa_core.proto import node
from msa_core.routing import pin_selections
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import Stream
from msa_core.runtime.tasks import queued, running
from msa_core.telemetry import tracing
from msa_core.transport.interface import TransportOptions
from msa_core.transport.receiver import Receiver

# How long a status waits for the search for a transport.
_LINK_SECONDS = 0.2
# How long a transfer that has failed waits to hear that its prompt has.
_CAUSE_SECONDS = 0.2


class RemotePrefiller:
    def __init__(self, engine: Engine, peers: Peers, transports: TransportOptions) -> None:
        self._engine = engine
        self._peers = peers
        self._receiver = Receiver(peers, transports, engine.model.decoder.device)
        self._loads = Loads(engine, self._receiver)

    async def supply(self, request: Request, start: node.Start) -> "Handoff":
        request.remote = True
        request.parked = True
        return Handoff(request, start, self._engine, self._peers, self._loads, self._receiver.options.seconds)

    async def transports(self, addresses: list[str]) -> str:
        """The names of those that reach these prefill nodes. Until any is known, the one that it tries first."""
        searches = [self._receiver.link(address) for address in addresses]
        if pending := [search for search in searches if not search.done()]:
            await asyncio.wait(pending, timeout=_LINK_SECONDS)
        found = [search for search in searches if search.done() and not search.cancelled() and not search.exception()]
        return ",".join(sorted({search.result().name for search in found})) or self._receiver.options.preferred


class Handoff:
    def __init__(
        self, request: Request, start: node.Start, engine: Engine, peers: Peers, loads: Loads, seconds: float
    ) -> None:
        """The KV may take so many `seconds` to arrive, once the prompt has been computed."""
        self._request = request
        self._engine = engine
        self._address = start.prefill_address
        self._peers = peers
        self._loads = loads
        self._seconds = seconds
        mesh = engine.model.group.mesh
        decoding = request.decoding
        # The prefill node knows no rules and reports nothing. Otherwise a step here chooses the first token.
        self._takes_token = not (start.token_ids or decoding.rules or decoding.report)
        self._call = node.PrefillRequest(
            prompt=start.prompt,
            sampling=decoding.sampling.to_proto(),
            fingerprint=engine.model.fingerprint.to_proto(),
            block_size=engine.model.attention.block_size,
            parts=[part_message(mesh.part_of(rank)) for rank in range(mesh.size)],
            int8=engine.layout.int8,
            prompt_logprobs=start.prompt_logprobs if start.HasField("prompt_logprobs") else None,
            prompt_hidden_states=start.prompt_hidden_states,
            urgency=start.urgency,
        )
        # What the prefill node said of the first prefill.
        self._first = node.Prefilled()

    async def run(self) -> None:
        need = await self._next_need()
        while True:
            need = await self._prefill(need) or await self._next_need()

    def describe(self, prefilled: node.Prefilled) -> None:
        # Each node's wait includes most of the other's.
        self._first.queue_seconds = max(self._first.queue_seconds, prefilled.queue_seconds)
        self._first.room = prefilled.room
        prefilled.CopyFrom(self._first)
        # Any further prefill only computes the same KV again.
        self._takes_token = False
        self._call.prompt.ClearField("session")
        self._call.ClearField("prompt_logprobs")
        self._call.urgency.begun = True

    async def _next_need(self) -> NeedsTurn | NeedsKV:
        need = await self._request.needs.get()
        assert isinstance(need, NeedsTurn | NeedsKV)
        return need

    async def _prefill(self, need: NeedsTurn | NeedsKV) -> NeedsTurn | NeedsKV | None:
        """One Prefill call. If the request has changed while it waited, returns what it needs now."""
        messages: asyncio.Queue[node.PrefillRequest | None] = asyncio.Queue()
        messages.put_nowait(self._opening(need))
        async with aclosing(self._peers.prefill(self._address).prefill(queued(messages))) as responses:
            turn = (await self._next_response(responses)).turn
            if isinstance(need, NeedsTurn):
                self._engine.send(self._engine.core.unpark, self._request)
                reserved = await self._next_need()
                if reserved.epoch != need.epoch or not isinstance(reserved, NeedsKV):
                    return reserved
                need = reserved
                messages.put_nowait(node.PrefillRequest(reservation=node.Reservation(held_tokens=need.held_tokens)))
            await self._receive(need, turn, responses)
        return None

    def _opening(self, need: NeedsTurn | NeedsKV) -> node.PrefillRequest:
        call = node.PrefillRequest()
        call.CopyFrom(self._call)
        call.prompt.token_ids.extend(need.token_ids)
        if call.prompt.HasField("memory"):
            call.prompt.memory.max_chunks = need.memory_slots
        if isinstance(need, NeedsKV):
            call.reservation.held_tokens.extend(need.held_tokens)
        return call

    async def _receive(self, need: NeedsKV, turn: node.Turn, responses: Stream[node.PrefillResponse]) -> None:
        sources = [Source(self._address_of(source), read_part(source.part)) for source in turn.sources]
        with (
            tracing.span("handoff", tracing.PARENTS.get()) as note,
            self._loads.loading(self._request, need, turn.ticket, sources) as load,
        ):
            if not (last := await self._outcome(load, responses)):
                return
            handoff = last.prefilled.handoff
            note({"bytes": handoff.bytes, "seconds": handoff.seconds, "overlapped_seconds": handoff.overlapped_seconds})
        self._engine.model.checkpoint.require_tokens([last.token.id])
        first_token = last.token.id if self._takes_token else None
        pin_selections(self._call.prompt, last.prefilled.round)
        selections = selections_of(self._call.prompt.memory.given)
        self._first = last.prefilled
        arrival = (need.epoch, list(last.memory_slots), selections, first_token)
        self._engine.send(self._engine.core.kv_arrived, self._request, *arrival)

    async def _outcome(self, load: Load, responses: Stream[node.PrefillResponse]) -> node.PrefillResponse | None:
        """The call's last response, once all KV has landed too. None if the load was void."""
        async with running(self._next_response(responses)) as computing:
            both: list[asyncio.Future[Any]] = [computing, load.outcome]
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            if load.outcome.done() and load.outcome.exception():
                # A prompt that fails withdraws its KV, and its own error says more.
                await asyncio.wait([computing], timeout=_CAUSE_SECONDS)
            if not computing.done() and not load.outcome.result():
                return None
            last = await computing
        computed_at = time.perf_counter()
        try:
            async with asyncio.timeout(self._seconds):
                if not await load.outcome:
                    return None
        except TimeoutError:
            raise Unavailable(f"the KV transfer from {self._address} took more than {self._seconds:g} s") from None
        last.prefilled.handoff.CopyFrom(load.summary(computed_at))
        return last

    async def _next_response(self, responses: Stream[node.PrefillResponse]) -> node.PrefillResponse:
        if (response := await anext(responses, None)) is None:
            raise Unavailable(f"the prefill on {self._address} ended before its first token")
        return response

    def _address_of(self, source: node.Source) -> str:
        if source.address.startswith(":"):
            return self._address.rpartition(":")[0] + source.address
        return source.address or self._address
