"""The decode node's RPCs."""

import asyncio
from collections.abc import AsyncIterator
from functools import cached_property
from weakref import WeakValueDictionary

import tokenizers

from decode_node.beams.search import BeamSearch
from decode_node.constraints.grammar import Grammars
from decode_node.feeds import Feeds
from decode_node.generation import Generation
from decode_node.wire import read_beams, read_start
from msa_core.engine.engine import Engine
from msa_core.engine.request import Request
from msa_core.engine.supply import Prefiller
from msa_core.engine.wire import info_message
from msa_core.errors import InvalidArgument
from msa_core.proto import node
from msa_core.rpc.services import Stream


class DecodeNode:
    def __init__(self, engine: Engine, prefiller: Prefiller) -> None:
        self.engine = engine
        self.requests: set[Request] = set()
        self._prefiller = prefiller
        self._grammars = Grammars(engine.model.checkpoint)
        self._feeds = Feeds()
        self._by_handle: WeakValueDictionary[str, Request] = WeakValueDictionary()

    async def info(self, request: node.InfoRequest) -> node.InfoResponse:
        return await info_message(self.engine, "decode", self.requests)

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
        supplies = {request: await self._prefiller.supply(request, start) for request in requests}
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
