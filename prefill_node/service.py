"""The prefill node's RPCs."""

import os
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace

from msa_core.checkpoint.fingerprint import Fingerprint, require_block_size, router_hash
from msa_core.engine.policy import PRIORITY_SECONDS, Policy
from msa_core.engine.sizing import cache_tokens, step_tokens, token_bytes
from msa_core.errors import InvalidArgument, RouterMissing
from msa_core.layers.weights import Weights
from msa_core.models.loader import Model
from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import Stream, pieces
from msa_core.runtime.tasks import all_of
from msa_core.runtime.worker import Worker
from msa_core.sampling.params import Sampling, require_alternatives
from msa_core.settings import NodeSettings
from prefill_node.adapting.fitting import Fitting
from prefill_node.batch import Resources
from prefill_node.encoding.ingest import ingest
from prefill_node.engine import Engine
from prefill_node.job import Handoff, Job
from prefill_node.prefix_cache import PrefixCache
from prefill_node.prompt import read_prompt
from prefill_node.reranking.reranker import Reranker
from prefill_node.routing.hedging import Hedger
from prefill_node.routing.router import AdaptedRouter, NativeRouter, Router
from prefill_node.routing.shards import PooledCache, Reader
from prefill_node.shared_cache import SharedCache

_ROUTERS_KEPT = 32
# Of the cache, the part for pooled K/V.
_POOLED_SHARE = 0.125


class PrefillNode:
    def __init__(self, model: Model, settings: NodeSettings, peers: Peers, worker: Worker, share: float = 1.0) -> None:
        """Its caches take `share` of the memory that the settings give for KV."""
        self._policy = Policy.named(settings.scheduling)
        self._cache_epoch = secrets.randbits(64)
        self._stats = stats = api.EngineStats()
        capacity = cache_tokens(model, settings, token_bytes(model), share) * token_bytes(model) * settings.prefix_cache
        url = settings.shared_cache
        shared = SharedCache(url, model.fingerprint, model.decoder.int8) if url else None
        self._pooled = PooledCache(int(capacity * _POOLED_SHARE), stats)
        self._prefixes = PrefixCache(model, capacity - self._pooled.entries.capacity, shared, stats)
        prefixes = self._prefixes if settings.prefix_cache else None
        reader = Reader(peers, self._pooled, Hedger(stats))
        resources = Resources(model, worker, step_tokens(model, settings), prefixes, reader, stats)
        self.engine = Engine(resources, settings.max_waiting)
        self._model = model
        self._reranker = Reranker(model)
        self._peers = peers
        self._worker = worker
        # By content hash, oldest first. A native checkpoint's own is under "".
        self._routers: dict[str, Router] = {}
        if model.checkpoint.native:
            weights = Weights(model.checkpoint, model.decoder.device, model.decoder.dtype)
            self._routers[""] = NativeRouter(model.checkpoint.native, model.decoder, weights)

    async def run(self) -> None:
        await all_of([self.engine.run(), *([self._prefixes.shared.run()] if self._prefixes.shared else [])])

    async def info(self, request: node.InfoRequest) -> node.InfoResponse:
        pages, pooled, shared = self._prefixes.pages, self._pooled.entries, self._prefixes.shared
        stats = api.EngineStats(
            cache_bytes=pages.size + pooled.size,
            cache_capacity_bytes=pages.capacity + pooled.capacity,
            cache_evictions=pages.evictions,
            sessions=pages.retention.sessions,
            shared_cache_errors=shared.errors if shared else 0,
            encoding_yields=self._worker.yields,
        )
        stats.MergeFrom(self._stats)
        status = api.NodeStatus(
            role="prefill",
            pid=os.getpid(),
            problem=self._model.share.group.problem or self._worker.problem,
            device=str(self._model.decoder.device),
            requests_running=len(self.engine.running),
            requests_waiting=len(self.engine.waiting),
            stats=stats,
        )
        return node.InfoResponse(
            status=status,
            fingerprint=self._model.fingerprint.to_proto(),
            block_size=self._model.share.attention.block_size,
            cache_epoch=self._cache_epoch,
            adapters=self._model.share.adapters,
        )

    async def evict(self, request: node.EvictRequest) -> node.EvictResponse:
        if request.HasField("session"):
            return node.EvictResponse(found=await self._prefixes.evict(request.session))
        self._cache_epoch = secrets.randbits(64)
        self._pooled.entries.reset()
        await self._prefixes.evict(None)
        return node.EvictResponse()

    async def encode(self, request: node.EncodeRequest) -> node.EncodeResponse:
        self._require_bank(request.bank)
        failed = await ingest(request, self._model, self._router(request.bank), self._peers, self._worker)
        return node.EncodeResponse(failed=failed)

    async def route(self, request: node.RouteRequest) -> node.RouteResponse:
        job = replace(self._job(request.prompt, request.urgency), depth=request.depth)
        if job.router is None:
            raise InvalidArgument("routing needs a bank, and no given selections")
        async with aclosing(self.engine.submit(job)) as messages:
            return node.RouteResponse(round=(await anext(messages)).prefilled.round)

    async def warm(self, request: node.WarmRequest) -> node.WarmResponse:
        prompt = read_prompt(request.prompt, self._model)
        if prompt.memory:
            self._require_bank(prompt.memory.bank)
        async with aclosing(self.engine.submit(Job(prompt, time.monotonic() + PRIORITY_SECONDS))) as messages:
            await anext(messages)
        return node.WarmResponse()

    async def prefill(self, request: node.PrefillRequest) -> Stream[node.PrefillResponse]:
        parties = ("the prefill node", "the decode node")
        self._model.fingerprint.require(Fingerprint.from_proto(request.fingerprint), *parties)
        require_block_size(self._model.share.attention.block_size, request.block_size, *parties)
        held = list(request.held_slots) or [0] * self._model.checkpoint.depth
        if len(held) != self._model.checkpoint.depth or min(held) < 0:
            raise InvalidArgument("held_slots needs a count for each layer")
        require_alternatives("prompt_logprobs", request.prompt_logprobs)
        scored = request.prompt_logprobs if request.HasField("prompt_logprobs") else None
        handoff = Handoff(Sampling.from_proto(request.sampling), held, request.int8, scored)
        job = replace(self._job(request.prompt, request.urgency), handoff=handoff)
        async with aclosing(self.engine.submit(job)) as messages:
            async for message in messages:
                yield message

    async def fit_router(self, request: node.FitRouterRequest) -> Stream[node.FitRouterResponse]:
        fitting = Fitting(self._model, self._worker, request)
        async for done in fitting.read():
            yield node.FitRouterResponse(done_tokens=done)
        for piece in pieces(await self._worker.run(AdaptedRouter(await fitting.fit()).to_bytes)):
            yield node.FitRouterResponse(done_tokens=done, data=piece)

    async def tune_router(self, request: node.TuneRouterRequest) -> Stream[node.TuneRouterResponse]:
        self._require_bank(request.bank)
        if not isinstance(current := self._router(request.bank), AdaptedRouter):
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
        self._routers[router_hash(data)] = await self._worker.run(AdaptedRouter.from_bytes, data, self._model.decoder)
        if len(self._routers) > _ROUTERS_KEPT:
            del self._routers[next(key for key in self._routers if key)]
        return node.LoadRouterResponse()

    def _job(self, message: node.Prompt, urgency: node.Urgency) -> Job:
        prompt, urgent = read_prompt(message, self._model), self._policy is Policy.PREFILL_FIRST and not urgency.begun
        job = Job(prompt, self._policy.rank(urgency), urgent=urgent)
        if prompt.memory:
            self._require_bank(prompt.memory.bank)
        if prompt.memory and not prompt.memory.given:
            job.router = self._router(prompt.memory.bank)
            if not set(prompt.memory.layers) <= set(job.stops):
                raise InvalidArgument(f"only the router layers {list(job.stops)} can attend to memory")
        return job

    def _require_bank(self, bank: node.Bank) -> None:
        self._model.fingerprint.require(Fingerprint.from_proto(bank.fingerprint), "the prefill node", "the bank")

    def _router(self, bank: node.Bank) -> Router:
        if bank.router not in self._routers:
            raise RouterMissing(f"this prefill node hasn't loaded the router {bank.router[:12]}")
        return self._routers[bank.router]
