"""The decode node's RPCs."""

import asyncio
from collections.abc import AsyncIterator
from functools import cached_property, partial
from weakref import WeakValueDictionary

import tokenizers

from decode_node.beams.search import BeamSearch
from decode_node.constraints.grammar import Grammars
from decode_node.feeds import Feeds
from decode_node.generation import Generation
from decode_node.handoff.pull import RemotePrefiller
from decode_node.wire import read_beams, read_start
from msa_core.engine.engine import Engine
from msa_core.engine.request import Request
from msa_core.engine.supply import Prefiller
from msa_core.engine.wire import info_message
from msa_core.errors import InvalidArgument
from msa_core.proto import node
from msa_core.rpc.services import Stream
from msa_core.telemetry.profiling import profiled


class DecodeNode:
    def __init__(self, engine: Engine, remote: RemotePrefiller | None, local: Prefiller | None) -> None:
        """Its prompts' KV comes from other nodes, from its own engine, or from whichever the gateway picks."""
        self.engine = engine
        self.requests: set[Request] = set()
        self.profile = partial(profiled, engine.worker)
        self._remote = remote
        self._local = local
        self._grammars = Grammars(engine.model.checkpoint)
        self._feeds = Feeds()
        self._by_handle: WeakValueDictionary[str, Request] = WeakValueDictionary()

    async def info(self, request: node.InfoRequest) -> node.InfoResponse:
        addresses = list(request.prefill_addresses)
        transports = "local"
        if self._remote and (addresses or not self._local):
            transports = await self._remote.transports(addresses)
        response = await info_message(self.engine, "decode", self.requests)
        response.status.kv_transport = transports
        return response

    async def evict(self, request: node.EvictRequest) -> node.EvictResponse:
        if self.engine.prefills:  # The prefill node that shares it does this, and clears the shared tier too.
            return node.EvictResponse()
        if request.HasField("session"):
            return node.EvictResponse(found=await self.engine.end_session(request.session) is not None)
        await (self.engine.forget_banks(request.banks) if request.banks else self.engine.reset_cache())
        return node.EvictResponse()

    def feed(self, request: node.FeedRequest) -> Stream[node.FeedResponse]:
        return self._feeds.serve(request)

    async def generate(self, commands: AsyncIterator[node.GenerateRequest]) -> Stream[node.GenerateResponse]:
        command = await anext(commands, None)
        if command is None or not command.HasField("start"):
            raise InvalidArgument("Generate must begin with a Start")
        start = command.start
        beams = read_beams(start) if start.HasField("beams") else None
        requests = [await read_start(start, self.engine, self._grammars) for _ in range(beams.width if beams else 1)]
        prefiller = (self._remote if start.prefill_address else None) or self._local
        if prefiller is None:
            raise InvalidArgument("this decode node needs a prefill node's address")
        supplies = {request: await prefiller.supply(request, start) for request in requests}
        if beams and beams.stop_strings:
            await asyncio.to_thread(self._decode, [])  # Not to load the tokenizer in the middle of a step.
        if start.handle:
            self._by_handle[start.handle] = requests[0]

        with self._feeds.open(start) as sender:
            generation = Generation(self.engine, supplies, sender)
            if beams:
                generation.search_beams(BeamSearch(beams, self._decode))
            self.requests.add(requests[0])
            try:
                async with generation.running(self._by_handle.get(start.parent), commands):
                    yield node.GenerateResponse()
                    await generation.wait()
            finally:
                self.requests.remove(requests[0])
        await self.engine.settled()  # A caller that waits for the call's end finds its blocks free.

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        """Only beams' stop strings need text here."""
        return tokenizers.Tokenizer.from_file(str(self.engine.model.checkpoint.folder / "tokenizer.json"))
