"""The decode node's RPCs."""

import os
from collections.abc import AsyncIterator, Awaitable

from decode_node.engine import Engine, Request
from decode_node.handoff import Handoff
from decode_node.speculation import Lookup
from msa_core.caching.block_keys import BlockKeys
from msa_core.caching.keys import Chain
from msa_core.caching.retention import Session
from msa_core.errors import InvalidArgument
from msa_core.model.loader import Model
from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import Stream
from msa_core.sampling import Sampling, Stopping
from msa_core.sequence import Sequence
from msa_core.settings import NodeSettings
from msa_core.tasks import running
from msa_core.worker import Worker


class DecodeNode:
    def __init__(self, model: Model, settings: NodeSettings, peers: Peers, worker: Worker) -> None:
        self.engine = Engine(model, settings, worker)
        self._model = model
        self._worker = worker
        self._handoff = Handoff(model, self.engine, peers)

    async def info(self, request: node.InfoRequest) -> node.InfoResponse:
        scheduler, block_bytes = self.engine.scheduler, self.engine.pool.blocks[0].nbytes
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
            problem=self._worker.problem,
            device=str(self._model.decoder.device),
            kv_blocks_in_use=blocks.in_use,
            kv_blocks_total=blocks.total,
            requests_running=len(scheduler.admitted),
            requests_waiting=len(scheduler.waiting),
            stats=stats,
        )
        return node.InfoResponse(
            status=status, fingerprint=self._model.fingerprint.to_proto(), block_size=blocks.block_size
        )

    async def evict(self, request: node.EvictRequest) -> node.EvictResponse:
        blocks = self.engine.scheduler.blocks
        if not request.HasField("session"):
            blocks.reset()
            return node.EvictResponse()
        keys = blocks.retention.end(request.session)
        blocks.forget(keys or ())
        return node.EvictResponse(found=keys is not None)

    async def generate(self, requests: AsyncIterator[node.GenerateRequest]) -> Stream[node.GenerateResponse]:
        first = await anext(requests, None)
        if first is None or not first.HasField("start"):
            raise InvalidArgument("Generate must begin with a Start")
        request = self._read(first.start)
        self._handoff.prepare(request, first.start.prompt)

        async def reporting(work: Awaitable[None]) -> None:
            try:
                await work
                request.outbox.put_nowait(None)
            except Exception as error:
                request.outbox.put_nowait(error)

        with self.engine.holding(request):
            async with (
                running(reporting(self._handoff.supply(request, first.start))),
                running(reporting(self._obey(request, requests))) as commands,
            ):
                while not (request.outbox.empty() and commands.done() and request.sequence.finished):
                    event = await request.outbox.get()
                    if isinstance(event, Exception):
                        raise event
                    if event is not None:
                        yield event

    def _read(self, start: node.Start) -> Request:
        prompt, stopping, checkpoint = start.prompt, Stopping.from_proto(start.stopping), self._model.checkpoint
        if start.append_tokens < 0 or prompt.memory.max_chunks < 0:
            raise InvalidArgument("append_tokens and max_chunks can't be negative")
        end, routers = prompt.first_position + len(prompt.token_ids), set(prompt.memory.layers)
        checkpoint.require_positions(end)
        if not routers <= set(range(checkpoint.depth)):
            raise InvalidArgument(f"memory layers must be between 0 and {checkpoint.depth - 1}")
        keys = BlockKeys(Chain.of(prompt), len(prompt.prefix_ids), end, checkpoint.depth, routers)
        sequence = Sequence(
            [keys.prompt_tokens + prompt.memory.max_chunks * (layer in routers) for layer in range(checkpoint.depth)],
            # The last token is sampled but never fed, so it needs no position.
            min(stopping.max_tokens + start.append_tokens, checkpoint.max_positions - end + 1),
            stopping,
            keys,
            self.engine.policy.rank(start.urgency),
            start.urgency.priority,
            Session.from_proto(prompt.session),
        )
        checkpoint.require_tokens(prompt.token_ids)
        lookup = Lookup(prompt.token_ids)
        sampling = Sampling.from_proto(start.sampling)
        return Request(sequence, sampling, end, lookup, start.return_logits, start.stream_tokens)

    async def _obey(self, request: Request, commands: AsyncIterator[node.GenerateRequest]) -> None:
        """Applies rewinds until the caller closes its side."""
        async for command in commands:
            if not command.HasField("rewind"):
                raise InvalidArgument("only a Rewind can follow the Start")
            rewind = command.rewind
            await self.engine.rewind(request, rewind.keep, list(rewind.token_ids), Stopping.from_proto(rewind.stopping))
