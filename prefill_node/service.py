"""The prefill node's RPCs."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from msa_core.checkpoint.fingerprint import Fingerprint, require_block_size, router_hash
from msa_core.engine.engine import Engine
from msa_core.engine.policy import PRIORITY_SECONDS
from msa_core.engine.request import LayerKV, Output, Prefilled, Request, Token
from msa_core.engine.sizing import free_host_memory
from msa_core.engine.wire import info_message, prefilled_message, read_request
from msa_core.errors import InvalidArgument
from msa_core.proto import api, node
from msa_core.routing import round_of
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import Stream, pieces
from msa_core.runtime.tasks import all_of, running
from msa_core.sampling.decoding import Decoding
from msa_core.sampling.params import Sampling, Stopping
from msa_core.settings import NodeSettings
from prefill_node.adapting.fitting import Fitting
from prefill_node.encoding.ingest import ingest
from prefill_node.prompts import LocalPrefiller
from prefill_node.reranking.reranker import Reranker
from prefill_node.routing.pooled_cache import PooledCache
from prefill_node.routing.registry import Routers
from prefill_node.routing.router import AdaptedRouter
from prefill_node.routing.shards import Shards
from prefill_node.shared_cache.tier import SharedTier
from prefill_node.wire import layer_messages, read_held_tokens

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
        self._reranker = Reranker(engine.model)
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
        failed = await ingest(request, self._model, self._routers.of(request.bank), self._peers, self._worker)
        return node.EncodeResponse(failed=failed)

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

    async def fit_router(self, request: node.FitRouterRequest) -> Stream[node.FitRouterResponse]:
        fitting = Fitting(self._model, self._worker, request)
        async for done in fitting.read():
            yield node.FitRouterResponse(done_tokens=done)
        for piece in pieces(await self._worker.run(AdaptedRouter(await fitting.fit()).to_bytes)):
            yield node.FitRouterResponse(done_tokens=done, data=piece)

    async def tune_router(self, request: node.TuneRouterRequest) -> Stream[node.TuneRouterResponse]:
        if not isinstance(current := self._routers.of(request.bank), AdaptedRouter):
            raise InvalidArgument("a native checkpoint keeps its own router")
        fitting = Fitting(self._model, self._worker, request.sample, request.held_out_passages)
        async for done in fitting.read(current.layers):
            yield node.TuneRouterResponse(done_tokens=done)
        trials, best = await fitting.tune(current, request.choose, request.training_steps)
        yield node.TuneRouterResponse(done_tokens=done, trials=trials)
        for piece in pieces(await self._worker.run(AdaptedRouter(best).to_bytes)) if best else ():
            yield node.TuneRouterResponse(done_tokens=done, data=piece)

    async def rerank(self, request: node.RerankRequest) -> node.RerankResponse:
        self._model.fingerprint.require(Fingerprint.from_proto(request.fingerprint), "the prefill node", "the bank")
        return await self._worker.run(self._reranker.rerank, request)

    async def load_router(self, requests: AsyncIterator[node.LoadRouterRequest]) -> node.LoadRouterResponse:
        data = b"".join([request.data async for request in requests])
        router = await self._worker.run(AdaptedRouter.from_bytes, data, self._model.decoder)
        self._routers.add(router_hash(data), router)
        return node.LoadRouterResponse()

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
