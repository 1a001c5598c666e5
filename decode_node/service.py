"""The decode node's RPCs."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing

from decode_node.engine import Engine, Request
from decode_node.pool import Pool
from msa_core.errors import InvalidArgument, Unavailable
from msa_core.model.loader import Model
from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import Stream
from msa_core.rpc.tensors import TensorReader
from msa_core.sampling import Sampling, Stopping
from msa_core.scheduler import Sequence, State
from msa_core.settings import NodeSettings
from msa_core.tasks import running
from msa_core.worker import Worker


class DecodeNode:
    def __init__(self, model: Model, settings: NodeSettings, peers: Peers, worker: Worker) -> None:
        self.engine = Engine(model, Pool(model, settings), worker)
        self._model = model
        self._peers = peers

    async def info(self, request: node.InfoRequest) -> node.InfoResponse:
        scheduler = self.engine.scheduler
        status = api.NodeStatus(
            role="decode",
            pid=os.getpid(),
            device=str(self._model.decoder.device),
            kv_blocks_in_use=scheduler.blocks.in_use,
            kv_blocks_total=scheduler.blocks.total,
            requests_running=len(scheduler.admitted),
            requests_waiting=len(scheduler.waiting),
        )
        return node.InfoResponse(
            status=status, fingerprint=self._model.fingerprint.to_proto(), block_size=scheduler.blocks.block_size
        )

    async def generate(self, requests: AsyncIterator[node.GenerateRequest]) -> Stream[node.GenerateResponse]:
        first = await anext(requests, None)
        if first is None or not first.HasField("start"):
            raise InvalidArgument("Generate must begin with a Start")
        request = self._read(first.start)
        with self.engine.holding(request):
            await request.admitted.wait()
            await self._pull_prompt(request, first.start)
            async with running(self._obey(request, requests)) as commands:
                while not (request.outbox.empty() and commands.done() and request.sequence.state is State.FINISHED):
                    event = await request.outbox.get()
                    if isinstance(event, Exception):
                        raise event
                    if event is not None:
                        yield event

    def _read(self, start: node.Start) -> Request:
        prompt, stopping = start.prompt, Stopping.from_proto(start.stopping)
        if start.append_tokens < 0 or prompt.memory.max_chunks < 0:
            raise InvalidArgument("append_tokens and max_chunks can't be negative")
        slots = len(prompt.prefix_ids) + len(prompt.token_ids)
        context = [
            slots + (prompt.memory.max_chunks if layer in prompt.memory.layers else 0)
            for layer in range(self._model.checkpoint.depth)
        ]
        end, limit = prompt.first_position + len(prompt.token_ids), self._model.checkpoint.max_positions
        self._model.checkpoint.require_positions(end)
        # The last token is sampled but never fed, so it needs no position.
        room = min(stopping.max_tokens + start.append_tokens, limit - end + 1)
        return Request(Sequence(context, room, stopping), Sampling.from_proto(start.sampling), end, start.return_logits)

    async def _pull_prompt(self, request: Request, start: node.Start) -> None:
        """Takes the prompt's KV layer by layer from the prefill node, and then its first token."""
        call = self._peers.prefill(start.prefill_address).prefill(
            node.PrefillRequest(
                prompt=start.prompt,
                sampling=request.sampling.to_proto(),
                fingerprint=self._model.fingerprint.to_proto(),
                block_size=self.engine.scheduler.blocks.block_size,
                return_logits=start.return_logits,
            )
        )
        reader, layers, last = TensorReader(), 0, node.PrefillResponse()
        async with aclosing(call) as messages:
            async for last in messages:
                for kv in reader.feed(last.frames):
                    self.engine.receive(request, layers, kv)
                    layers += 1
        if layers < self._model.checkpoint.depth or not last.HasField("token"):
            raise Unavailable(f"the KV transfer from {start.prefill_address} ended after {layers} layers")
        self._model.checkpoint.require_tokens([last.token.id])
        request.outbox.put_nowait(node.GenerateResponse(prefilled=last.round))
        self.engine.emit(request, last.token)

    async def _obey(self, request: Request, commands: AsyncIterator[node.GenerateRequest]) -> None:
        """Applies rewinds until the caller closes its side."""
        try:
            async for command in commands:
                if not command.HasField("rewind"):
                    raise InvalidArgument("only a Rewind can follow the Start")
                rewind = command.rewind
                self.engine.rewind(request, rewind.keep, list(rewind.token_ids), Stopping.from_proto(rewind.stopping))
            request.outbox.put_nowait(None)
        except Exception as error:
            request.outbox.put_nowait(error)
