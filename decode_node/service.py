"""The decode node's RPCs."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from weakref import WeakValueDictionary

from decode_node.constraints.grammar import Grammars
from decode_node.engine import Engine
from decode_node.feeds import Feeds
from decode_node.handoff import Handoff
from decode_node.request import Request, read_request
from msa_core.errors import InvalidArgument
from msa_core.models.loader import Model
from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import Stream
from msa_core.runtime.tasks import running
from msa_core.runtime.worker import Worker
from msa_core.sampling.params import Stopping
from msa_core.settings import NodeSettings


class DecodeNode:
    def __init__(self, model: Model, settings: NodeSettings, peers: Peers, worker: Worker) -> None:
        self.engine = Engine(model, settings, worker)
        self._model = model
        self._worker = worker
        self._handoff = Handoff(model, self.engine, peers)
        self._grammars = Grammars(model.checkpoint)
        self._feeds = Feeds()
        self._by_handle: WeakValueDictionary[str, Request] = WeakValueDictionary()

    async def info(self, request: node.InfoRequest) -> node.InfoResponse:
        scheduler, block_bytes = self.engine.scheduler, self.engine.pool.block_bytes
        blocks = scheduler.blocks
        stats = api.EngineStats(
            cache_bytes=blocks.cached * block_bytes,
            cache_capacity_bytes=blocks.total * block_bytes,
            cache_evictions=blocks.evictions,
            sessions=blocks.retention.sessions,
            **vars(scheduler.residency.counters),
        )
        stats.MergeFrom(self.engine.stats)
        status = api.NodeStatus(
            role="decode",
            pid=os.getpid(),
            problem=self._model.share.group.problem or self._worker.problem,
            device=str(self._model.decoder.device),
            kv_blocks_in_use=blocks.in_use,
            kv_blocks_total=blocks.total,
            requests_running=len(scheduler.admitted),
            requests_waiting=len(scheduler.waiting),
            stats=stats,
        )
        return node.InfoResponse(
            status=status,
            fingerprint=self._model.fingerprint.to_proto(),
            block_size=blocks.block_size,
            adapters=self._model.share.adapters,
        )

    async def evict(self, request: node.EvictRequest) -> node.EvictResponse:
        blocks = self.engine.scheduler.blocks
        if not request.HasField("session"):
            blocks.reset()
            return node.EvictResponse()
        keys = blocks.retention.end(request.session)
        blocks.forget(keys or ())
        return node.EvictResponse(found=keys is not None)

    def feed(self, request: node.FeedRequest) -> Stream[node.FeedResponse]:
        return self._feeds.serve(request)

    async def generate(self, requests: AsyncIterator[node.GenerateRequest]) -> Stream[node.GenerateResponse]:
        command = await anext(requests, None)
        if command is None or not command.HasField("start"):
            raise InvalidArgument("Generate must begin with a Start")
        start = command.start
        request = await read_request(start, self._model, self.engine.policy, self._grammars)
        self._handoff.prepare(request, start.prompt)
        parent, first = await self._parent_of(request, start.parent)
        if start.handle:
            self._by_handle[start.handle] = request

        async def reporting(work: Callable[[], Awaitable[None]]) -> None:
            try:
                await work()
                request.outbox.put_nowait(None)
            except Exception as error:
                request.outbox.put_nowait(error)

        with self._feeds.open(start) as request.sender, self.engine.holding(request, parent) as forked:
            if forked:
                self.engine.begin(request, node.Prefilled(), first)
            async with (
                running(reporting(lambda: self._handoff.supply(request, start, forked))),
                running(reporting(lambda: self._obey(request, requests))) as commands,
            ):
                yield node.GenerateResponse()
                while not (request.outbox.empty() and commands.done() and request.sequence.finished):
                    if failure := await request.outbox.get():
                        raise failure

    async def _parent_of(self, request: Request, handle: str) -> tuple[Request | None, node.Token | None]:
        """The request to fork it from, if that is here, and its first token if it came with none."""
        parent = self._by_handle.get(handle)
        if parent is None or request.sequence.tokens:
            return parent, None
        return (parent, await self.engine.first_token(request, parent.state)) if parent.state else (None, None)

    async def _obey(self, request: Request, commands: AsyncIterator[node.GenerateRequest]) -> None:
        """Applies rewinds until the caller closes its side."""
        async for command in commands:
            if not command.HasField("rewind"):
                raise InvalidArgument("only a Rewind can follow the Start")
            rewind = command.rewind
            await self.engine.rewind(request, rewind.keep, list(rewind.token_ids), Stopping.from_proto(rewind.stopping))
