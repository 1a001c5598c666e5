"""The prefill node's RPCs."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from msa_core.checkpoint.fingerprint import Fingerprint, require_block_size
from msa_core.engine.engine import Engine
from msa_core.engine.policy import PRIORITY_SECONDS
from msa_core.engine.request import LayerKV, Output, Prefilled, Request, Token
from msa_core.engine.sizing import free_host_memory
from msa_core.engine.wire import info_message, prefilled_message, read_request
from msa_core.errors import InvalidArgument
from msa_core.proto import api, node
from msa_core.routing import round_of
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import Stream
from msa_core.runtime.tasks import all_of, running
from msa_core.sampling.decoding import Decoding
from msa_core.sampling.params import Sampling, Stopping
from msa_core.settings import NodeSettings
from prefill_node.adapted.encoders import LAYER, Encoders
from prefill_node.adapted.search import Search
from prefill_node.encoding.encoder import Encoded
from prefill_node.encoding.ingest import deliver, encode_natively
from prefill_node.prompts import LocalPrefiller
from prefill_node.routing.pooled_cache import PooledCache
from prefill_node.routing.registry import Routers
from prefill_node.routing.shards import Shards
from prefill_node.shared_cache.tier import SharedTier
from prefill_node.wire import layer_messages, read_held_tokens, read_memory

# The cache of pooled K/V is this share of the pool's size, and at most this share of the host's free memory.
_POOLED_SHARE = 0.0625
_FIRST_TOKEN = Stopping(1)


class PrefillNode:
    def __init__(self, engine: Engine, routers: Routers, settings: NodeSettings, peers: Peers) -> None:
        self.engine = engine
        self.requests: set[Request] = set()
        self.shared = (
            SharedTier(settings.shared_cache, engine) if settings.shared_cache and settings.prefix_cache else None
        )
        pool = engine.core.scheduler.pool
        pool_bytes = pool.total * pool.block_size * engine.layout.token_bytes
        pooled_bytes = int(min(pool_bytes, free_host_memory()) * _POOLED_SHARE) * settings.prefix_cache
        self._shards = Shards(peers, PooledCache(pooled_bytes))
        self.prefiller = LocalPrefiller(engine, routers, self._shards, self.shared)
        self._routers = routers
        self._model = engine.model
        self._worker = engine.worker
        self._encoders = Encoders(engine.model.decoder.device, engine.worker)
        self._search = Search(self._encoders, self._shards)
        self._peers = peers
        self._cache_epoch = secrets.randbits(64)

    async def run(self) -> None:
        """Its background work."""
        if self.shared:
            await all_of([self.shared.run(), self.shared.store.run()])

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
        await self.engine.reset_cache()
        if self.shared:
            await self.shared.forget(None)
        return node.EvictResponse()

    async def encode(self, request: node.EncodeRequest) -> node.EncodeResponse:
        if request.bank.adapted:
            layers: tuple[int, ...] = (LAYER,)
            results = await self._encoders.encode(request.bank, dict(sorted(request.passages.items())))
        else:
            router = self._routers.of(request.bank)
            layers = router.layers
            results = await encode_natively(request, self._model, router, self._worker)
        encoded = {number: result for number, result in results.items() if isinstance(result, Encoded)}
        await deliver(request, layers, encoded, self._peers)
        return node.EncodeResponse(failed={number: why for number, why in results.items() if isinstance(why, str)})

    async def route(self, message: node.RouteRequest) -> node.RouteResponse:
        request = read_request(message.prompt, self.engine, message.urgency, _FIRST_TOKEN)
        supply = await self.prefiller.prepare(request, message.prompt)
        if not supply.retrieval or not request.router:
            raise InvalidArgument("routing needs a bank, and no given selections")
        async with self._running(request, partial(supply.retrieval.rank, message.depth)) as next_output:
            await next_output()
        supply.share()
        return node.RouteResponse(round=round_of(supply.retrieval.selections))

    async def warm(self, message: node.WarmRequest) -> node.WarmResponse:
        request = read_request(message.prompt, self.engine, node.Urgency(), _FIRST_TOKEN)
        request.rank = time.monotonic() + PRIORITY_SECONDS
        supply = await self.prefiller.prepare(request, message.prompt)
        # One that routes has cached all that it can when it first asks for memory.
        async with self._running(request, request.needs.get if request.router else supply.run) as next_output:
            await next_output()
        supply.share()
        await self.engine.settled()
        return node.WarmResponse()

    async def prefill(self, message: node.PrefillRequest) -> Stream[node.PrefillResponse]:
        parties = ("the prefill node", "the decode node")
        self._model.fingerprint.require(Fingerprint.from_proto(message.fingerprint), *parties)
        require_block_size(self.engine.layout.block_size, message.block_size, *parties)
        request = read_request(message.prompt, self.engine, message.urgency, _FIRST_TOKEN)
        request.decoding = Decoding(Sampling.from_proto(message.sampling))
        request.export_from = read_held_tokens(message, self.engine.layout.layers)
        supply = await self.prefiller.supply(request, message)
        last = node.PrefillResponse()
        async with self._running(request, supply.run) as next_output:
            while not last.HasField("token"):
                match output := await next_output():
                    case LayerKV():
                        for frames in await asyncio.to_thread(
                            layer_messages, output, message.int8, self._model.decoder.dtype
                        ):
                            yield frames
                    case Prefilled():
                        last.prefilled.CopyFrom(prefilled_message(output))
                        supply.describe(last.prefilled)
                    case Token():
                        last.token.id = output.id
                        last.token.SetInParent()
        yield last

    async def retrieve(self, request: node.RetrieveRequest) -> node.RetrieveResponse:
        return await self._search.retrieve(read_memory(request.memory), request.text, request.terms)

    async def rerank(self, request: node.RerankRequest) -> node.RerankResponse:
        return node.RerankResponse(logits=await self._encoders.rerank(request))

    @contextlib.asynccontextmanager
    async def _running(
        self, request: Request, work: Callable[[], Awaitable[object]]
    ) -> AsyncIterator[Callable[[], Awaitable[Output | None]]]:
        """Runs the request, with `work` beside it. What it yields gives the next output, or None when `work` has ended.

        The outputs are the request's own send buffer, so a slow reader holds no blocks and stalls no one.
        """
        outputs: asyncio.Queue[Output | None] = asyncio.Queue()

        def listen(output: Output) -> None:
            outputs.put_nowait(output)
            if isinstance(output, Token):
                self.engine.send(self.engine.core.remove, request)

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
            with self.engine.holding(request):
                async with running(report()):
                    yield next_output
        finally:
            self.requests.remove(request)
