"""The prefill node's RPCs."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial
from weakref import WeakValueDictionary

from msa_core.engine.engine import Engine
from msa_core.engine.policy import PRIORITY_SECONDS
from msa_core.engine.wire import info_message, read_request
from msa_core.errors import InvalidArgument
from msa_core.proto import api, node
from msa_core.routing import round_of
from msa_core.rpc.peers import Peers
from msa_core.runtime.memory import free_host_memory
from msa_core.runtime.tasks import all_of
from msa_core.sampling.params import Stopping
from msa_core.settings import NodeSettings
from msa_core.telemetry.profiling import profiled
from msa_core.transport.interface import TransportOptions
from msa_core.transport.receiver import Receiver
from msa_core.transport.sender import Sender
from prefill_node.adapted.encoders import LAYER, Encoders
from prefill_node.adapted.search import Search
from prefill_node.encoding.encoder import Encoded
from prefill_node.encoding.ingest import deliver, encode_natively
from prefill_node.handoff import Handoffs
from prefill_node.prompts import LocalPrefiller
from prefill_node.routing.pooled_cache import PooledCache
from prefill_node.routing.registry import Routers
from prefill_node.routing.shards import Shards
from prefill_node.running import Prompts
from prefill_node.shared_cache.tier import SharedTier
from prefill_node.wire import read_memory

# The cache of pooled K/V is this share of the pool's size, and at most this share of the host's free memory.
_POOLED_SHARE = 0.0625
_FIRST_TOKEN = Stopping(1)


class PrefillNode:
    def __init__(
        self, engine: Engine, routers: Routers, settings: NodeSettings, peers: Peers, transports: TransportOptions
    ) -> None:
        self.engine = engine
        self.sender = Sender(transports, engine.model.decoder.device)
        self.shared = SharedTier(settings, engine) if settings.shared_cache and settings.prefix_cache else None
        pool = engine.core.scheduler.pool
        pool_bytes = pool.total * pool.block_size * engine.layout.token_bytes
        pooled_bytes = (
            int(min(pool_bytes, free_host_memory(settings.memory_budget)) * _POOLED_SHARE) * settings.prefix_cache
        )
        self._shards = Shards(peers, Receiver(peers, transports), PooledCache(pooled_bytes))
        self.prefiller = LocalPrefiller(engine, routers, self._shards, self.shared)
        self._prompts = Prompts(engine)
        self.requests = self._prompts.requests
        self.prefill = Handoffs(engine, self.prefiller, self._prompts, self.sender).serve
        self.profile = partial(profiled, engine.worker)
        self._routers = routers
        self._model = engine.model
        self._worker = engine.worker
        self._encoders = Encoders(engine.model.decoder.device, engine.worker)
        self._search = Search(self._encoders, self._shards)
        self._peers = peers
        # By bank. Its stretches are encoded one after another, and those of different banks take turns.
        self._encoding: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._cache_epoch = secrets.randbits(64)

    async def run(self) -> None:
        """Its background work."""
        if self.shared:
            await all_of([self.shared.run(), self.shared.store.run()])

    async def flush(self) -> None:
        if self.shared:
            await self.shared.flush()

    async def info(self, request: node.InfoRequest) -> node.InfoResponse:
        response = await info_message(self.engine, "prefill", self.requests)
        response.epoch = self._cache_epoch
        own = api.EngineStats(
            pooled_cache_queries=self._shards.cache.queries,
            pooled_cache_hits=self._shards.cache.hits,
            hedged_reads=self._shards.hedger.hedged,
            shared_cache_hits=self.shared.hits if self.shared else 0,
            shared_cache_errors=self.shared.store.errors if self.shared else 0,
            encoding_yields=self._worker.yields,
        )
        response.status.stats.MergeFrom(own)
        return response

    async def evict(self, request: node.EvictRequest) -> node.EvictResponse:
        if request.HasField("session"):
            keys = await self.engine.end_session(request.session)
            if self.shared and keys:
                await self.shared.forget(keys)
            return node.EvictResponse(found=keys is not None)
        self._cache_epoch = secrets.randbits(64)
        if banks := set(request.banks):
            self._shards.cache.forget_banks(banks)
            await self.engine.forget_banks(banks)
            if self.shared:
                await self.shared.store.forget_banks(banks)
            return node.EvictResponse()
        self._shards.cache.reset()
        self.prefiller.images.forget()
        await self.engine.reset_cache()
        if self.shared:
            await self.shared.forget(None)
        return node.EvictResponse()

    async def encode(self, requests: AsyncIterator[node.EncodeRequest]) -> node.EncodeResponse:
        if (request := await anext(requests, None)) is None:
            raise InvalidArgument("Encode needs a request")
        async with self._encoding.setdefault(request.bank.uuid, asyncio.Lock()):
            began = time.perf_counter()
            layers, results = await self._encode(request)
            seconds = time.perf_counter() - began
        await anext(requests, None)
        encoded = {number: result for number, result in results.items() if isinstance(result, Encoded)}
        await deliver(request, layers, encoded, self._peers)
        failed = {number: why for number, why in results.items() if isinstance(why, str)}
        return node.EncodeResponse(failed=failed, seconds=seconds)

    async def route(self, message: node.RouteRequest) -> node.RouteResponse:
        request = read_request(message.prompt, self.engine, message.urgency, _FIRST_TOKEN)
        supply = await self.prefiller.prepare(request, message.prompt)
        if not supply.retrieval or not request.router:
            raise InvalidArgument("routing needs a bank, and no given selections")
        async with self._prompts.running(request, partial(supply.retrieval.rank, message.depth)) as next_output:
            await next_output()
        supply.share()
        return node.RouteResponse(round=round_of(supply.retrieval.selections))

    async def warm(self, message: node.WarmRequest) -> node.WarmResponse:
        request = read_request(message.prompt, self.engine, node.Urgency(), _FIRST_TOKEN)
        request.rank = time.monotonic() + PRIORITY_SECONDS
        supply = await self.prefiller.prepare(request, message.prompt)
        # One that routes has cached all that it can when it first asks for memory.
        async with self._prompts.running(request, request.needs.get if request.router else supply.run) as next_output:
            await next_output()
        supply.share()
        await self.engine.settled()
        return node.WarmResponse()

    async def retrieve(self, request: node.RetrieveRequest) -> node.RetrieveResponse:
        return await self._search.retrieve(read_memory(request.memory), request.text, request.terms, request.caller)

    async def rerank(self, request: node.RerankRequest) -> node.RerankResponse:
        return await self._encoders.rerank(request)

    async def embed(self, request: node.EmbedRequest) -> node.EmbedResponse:
        return await self._encoders.embed(request)

    async def _encode(self, request: node.EncodeRequest) -> tuple[tuple[int, ...], dict[int, Encoded | str]]:
        """The layers that the bank stores, and each passage's states or why it has none."""
        if request.bank.adapted:
            return (LAYER,), await self._encoders.encode(request.bank, dict(sorted(request.passages.items())))
        router = self._routers.of(request.bank)
        return router.layers, await encode_natively(request, self._model, router, self._worker)
