"""Stage 2 for one batch: the forward pass, with a trip to the shards at each router layer."""

import asyncio
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from msa_core.errors import NotFound
from msa_core.model.loader import Model
from msa_core.proto import node
from msa_core.routing import Hit, round_of
from msa_core.rpc.peers import Peers
from msa_core.rpc.tensors import frames_of, pack
from msa_core.sampler import sample
from msa_core.sampling import Sampling
from msa_core.worker import Worker
from prefill_node.forward import Forward, Prefixes
from prefill_node.prompt import Prompt
from prefill_node.router import Router
from prefill_node.shards import Shards


@dataclass(eq=False)
class Job:
    prompt: Prompt
    # Set if the prompt routes.
    router: Router | None
    # None if only the routing is wanted.
    sampling: Sampling | None
    # Hits to report per layer, if more than top-k.
    depth: int = 0
    return_logits: bool = False
    selections: dict[int, list[Hit]] = field(default_factory=dict)
    # The job's own send buffer, which holds at most its own KV: the batch never waits for a reader.
    outbox: asyncio.Queue[node.PrefillResponse | Exception] = field(default_factory=asyncio.Queue)
    abandoned: bool = False

    @property
    def kind(self) -> Hashable:
        """Jobs of one kind can share a batch."""
        memory = self.prompt.memory
        shards = memory and (memory.bank.uuid, *(shard.index for shard in memory.shards))
        return (self.sampling is None, shards)


class Batch:
    def __init__(self, jobs: list[Job], model: Model, prefixes: Prefixes, peers: Peers, worker: Worker) -> None:
        self._jobs = jobs
        self._model = model
        self._prefixes = prefixes
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._memories = {i: job.prompt.memory for i, job in enumerate(jobs) if job.prompt.memory}
        self._routers = {i: job.router for i, job in enumerate(jobs) if job.router}
        self._generates = jobs[0].sampling is not None
        first = jobs[0].prompt.memory
        self._shards = Shards(peers, first.bank, first.shards) if first else Shards(peers, node.Bank(), [])

    async def run(self) -> None:
        prompts = [job.prompt for job in self._jobs]
        forward = await self._worker.run(Forward, self._model, prompts, self._prefixes, self._send_layer)
        for i, memory in self._memories.items():
            self._jobs[i].selections.update(memory.given)

        stops = {layer for memory in self._memories.values() for layer in memory.layers}
        stops.update(layer for router in self._routers.values() for layer in router.layers)
        for layer in sorted(stops):
            await self._route(layer, await self._worker.run(self._queries_at, forward, layer))
            if self._generates or layer < max(stops):
                forward.memory = await self._fetch(layer)

        tokens = await self._worker.run(self._first_tokens, forward) if self._generates else [None] * len(prompts)
        for job, token in zip(self._jobs, tokens, strict=True):
            job.outbox.put_nowait(node.PrefillResponse(round=round_of(job.selections), token=token))

    def _queries_at(self, forward: Forward, layer: int) -> dict[int, Tensor]:
        forward.run_to(layer)
        queries = {}
        for i, router in self._routers.items():
            if layer in router.layers:
                memory = self._memories[i]
                rows = [forward.starts[i] + index for index in memory.routing_indices]
                queries[i] = router.query(layer, forward.projection, rows, memory.reductions, memory.bank.cosine).cpu()
        return queries

    async def _route(self, layer: int, vectors: dict[int, Tensor]) -> None:
        if not vectors:
            return
        queries = [
            node.Query(
                version=self._memories[i].version,
                top_k=max(self._memories[i].top_k, self._jobs[i].depth),
                reductions=self._memories[i].reductions.to_proto(),
                allowed=self._memories[i].allowed,
            )
            for i in vectors
        ]
        for i, hits in zip(vectors, await self._shards.score(layer, queries, [*vectors.values()]), strict=True):
            self._jobs[i].selections[layer] = hits

    async def _fetch(self, layer: int) -> dict[int, list[Tensor]]:
        """Each prompt's memory at this layer, in order of number whatever the sharding."""
        chosen = {
            i: sorted(hit.number for hit in memory.given.get(layer, self._jobs[i].selections[layer][: memory.top_k]))
            for i, memory in self._memories.items()
            if layer in memory.layers
        }
        found = await self._shards.fetch(layer, {(n, self._memories[i].version) for i in chosen for n in chosen[i]})
        for i, numbers in chosen.items():
            if missing := [number for number in numbers if number not in found]:
                self._jobs[i].outbox.put_nowait(NotFound(f"no shard has pooled K/V for passage {missing[0]}"))
        return {i: [found[n] for n in numbers if n in found] for i, numbers in chosen.items()}

    def _send_layer(self, kv: Sequence[Tensor]) -> None:
        """On the worker's thread, so the event loop sends this layer while the next is computed."""
        for job, slots in zip(self._jobs, kv, strict=True):
            if self._generates and not job.abandoned:
                for message in pack(node.PrefillResponse(), [slots]):
                    self._loop.call_soon_threadsafe(job.outbox.put_nowait, message)

    def _first_tokens(self, forward: Forward) -> Sequence[node.Token | None]:
        logits = forward.logits()
        positions = [job.prompt.first_position + len(job.prompt.token_ids) for job in self._jobs]
        tokens = sample(logits, [job.sampling or Sampling() for job in self._jobs], positions)
        return [
            node.Token(id=token, logits=frames_of(row) if job.return_logits else None)
            for job, token, row in zip(self._jobs, tokens, logits, strict=True)
        ]
