"""The prefill node's RPCs."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing

from msa_core.errors import InvalidArgument, RouterMissing
from msa_core.fingerprint import Fingerprint, require_block_size, router_hash
from msa_core.model.loader import Model
from msa_core.model.weights import Weights
from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import FRAME_BYTES, Stream
from msa_core.sampling import Sampling
from msa_core.worker import Worker
from prefill_node.batch import Job
from prefill_node.encoder import batch_tokens, packs
from prefill_node.engine import Engine
from prefill_node.ingest import ingest
from prefill_node.prompt import Prompt, read_prompt
from prefill_node.router import AdaptedRouter, NativeRouter, Router
from prefill_node.whitening import Whitening

_ROUTERS_KEPT = 32


class PrefillNode:
    def __init__(self, model: Model, peers: Peers, worker: Worker) -> None:
        self.engine = Engine(model, peers, worker)
        self._model = model
        self._peers = peers
        self._worker = worker
        # By content hash, oldest first. A native checkpoint's own is under "".
        self._routers: dict[str, Router] = {}
        if model.checkpoint.native:
            weights = Weights(model.checkpoint, model.decoder.device, model.decoder.dtype)
            self._routers[""] = NativeRouter(model.checkpoint.native, model.decoder, weights)

    async def info(self, request: node.InfoRequest) -> node.InfoResponse:
        status = api.NodeStatus(
            role="prefill",
            pid=os.getpid(),
            device=str(self._model.decoder.device),
            requests_running=len(self.engine.running),
            requests_waiting=len(self.engine.waiting),
        )
        return node.InfoResponse(
            status=status, fingerprint=self._model.fingerprint.to_proto(), block_size=self._model.attention.block_size
        )

    async def encode(self, request: node.EncodeRequest) -> node.EncodeResponse:
        self._require_bank(request.bank)
        failed = await ingest(request, self._model, self._router(request.bank), self._peers, self._worker)
        return node.EncodeResponse(failed=failed)

    async def route(self, request: node.RouteRequest) -> node.RouteResponse:
        prompt, router = self._read(request.prompt)
        if router is None:
            raise InvalidArgument("routing needs a bank, and no given selections")
        async with aclosing(self.engine.submit(Job(prompt, router, None, request.depth))) as messages:
            return node.RouteResponse(round=(await anext(messages)).round)

    async def prefill(self, request: node.PrefillRequest) -> Stream[node.PrefillResponse]:
        parties = ("the prefill node", "the decode node")
        self._model.fingerprint.require(Fingerprint.from_proto(request.fingerprint), *parties)
        require_block_size(self._model.attention.block_size, request.block_size, *parties)
        prompt, router = self._read(request.prompt)
        job = Job(prompt, router, Sampling.from_proto(request.sampling), return_logits=request.return_logits)
        async with aclosing(self.engine.submit(job)) as messages:
            async for message in messages:
                yield message

    async def fit_router(self, request: node.FitRouterRequest) -> Stream[node.FitRouterResponse]:
        whitening = await self._worker.run(Whitening, self._model, request.layers, request.heads, request.head_dim)
        passages, done = [passage.ids for passage in request.passages], 0
        for passage in passages:
            self._model.checkpoint.require_tokens(passage)
        for span in packs(passages, batch_tokens(self._model)):
            await self._worker.run_in_background(whitening.observe, passages[span])
            done += sum(map(len, passages[span]))
            yield node.FitRouterResponse(done_tokens=done)
        data = await self._worker.run_in_background(lambda: whitening.router().to_bytes())
        for start in range(0, len(data), FRAME_BYTES):
            yield node.FitRouterResponse(done_tokens=done, data=data[start : start + FRAME_BYTES])

    async def load_router(self, requests: AsyncIterator[node.LoadRouterRequest]) -> node.LoadRouterResponse:
        data = b"".join([request.data async for request in requests])
        self._routers[router_hash(data)] = await self._worker.run(AdaptedRouter.from_bytes, data, self._model.decoder)
        if len(self._routers) > _ROUTERS_KEPT:
            del self._routers[next(key for key in self._routers if key)]
        return node.LoadRouterResponse()

    def _read(self, message: node.Prompt) -> tuple[Prompt, Router | None]:
        prompt = read_prompt(message, self._model)
        if prompt.memory is None:
            return prompt, None
        self._require_bank(prompt.memory.bank)
        if prompt.memory.given:
            return prompt, None
        router = self._router(prompt.memory.bank)
        if not set(prompt.memory.layers) <= set(router.layers):
            raise InvalidArgument(f"only the router layers {list(router.layers)} can attend to memory")
        return prompt, router

    def _require_bank(self, bank: node.Bank) -> None:
        self._model.fingerprint.require(Fingerprint.from_proto(bank.fingerprint), "the prefill node", "the bank")

    def _router(self, bank: node.Bank) -> Router:
        if bank.router not in self._routers:
            raise RouterMissing(f"this prefill node hasn't loaded the router {bank.router[:12]}")
        return self._routers[bank.router]
