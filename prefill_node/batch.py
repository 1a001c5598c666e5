"""Stage 2 for one batch, in steps of a bounded number of tokens.

The layers below the first router layer run first, for the tokens that the cache lacks. Above it every
token depends on all the routing tokens, so unless the selections are given, all tokens go from one
router layer to the next, with a trip to the shards at each.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from msa_core.errors import NotFound
from msa_core.kv.keys import PAGE_TOKENS
from msa_core.kv.quantization import quantize
from msa_core.models.layer import Projection
from msa_core.models.loader import Model
from msa_core.proto import api, node
from msa_core.routing import round_of
from msa_core.runtime.tasks import all_of
from msa_core.runtime.worker import Worker
from msa_core.transport.staging import upload
from msa_core.transport.tensors import pack
from prefill_node.forward import Lane, Slice, cut
from prefill_node.job import Job
from prefill_node.outputs import SCORED_ROWS, first_tokens, prompt_scores
from prefill_node.prefix_cache import Page, PrefixCache
from prefill_node.routing.shards import Reader, Shards

Result = TypeVar("Result")


@dataclass(frozen=True)
class Resources:
    """What a node's batches share."""

    model: Model
    worker: Worker
    step_tokens: int
    # None when caching is off.
    prefixes: PrefixCache | None
    reader: Reader
    stats: api.EngineStats


class Batch:
    def __init__(self, jobs: list[Job], resources: Resources, turn: Callable[[], Awaitable[None]]) -> None:
        """`turn` returns when the batch may take its next step."""
        self._jobs = jobs
        self._node = resources
        self._turn = turn
        self._loop = asyncio.get_running_loop()
        self._lanes: list[Lane] = []
        self._memories = {i: job.prompt.memory for i, job in enumerate(jobs) if job.prompt.memory}
        first = jobs[0].prompt.memory
        self._shards = Shards(resources.reader, first.bank if first else node.Bank(), first.shards if first else [])
        # By job: the names of its pages, and the slots that the cache saved it.
        self._keys: list[list[bytes]] = [[] for _ in jobs]
        self._saved = [0] * len(jobs)
        # Those that run on with part of their memory missing, for the others' sake. Nothing of theirs is cached.
        self._failed: set[int] = set()
        self._began = time.perf_counter()
        self._routing_seconds = 0.0

    async def run(self) -> None:
        model, first = self._node.model, self._jobs[0]
        lower, upper = range(first.split), range(first.split, model.checkpoint.depth)
        self._lanes = await self._node.worker.run(
            lambda: [Lane(model, job.prompt, partial(_send_layer, self._loop, job)) for job in self._jobs]
        )
        if lower:
            await self._through_cache(lower)
        if first.stops:
            await self._routed(upper)
        elif not self._memories or self._memories[0].given:
            for i, memory in self._memories.items():
                self._jobs[i].selections.update(memory.given)
            layers = {layer for memory in self._memories.values() for layer in memory.layers}
            await self._on_shards(all_of(map(self._fetch, layers)))
            await self._through_cache(upper)

        ends = await self._outputs() if first.handoff else [node.PrefillResponse() for _ in self._jobs]
        for job, end, keys, saved in zip(self._jobs, ends, self._keys, self._saved, strict=True):
            if job.prompt.session and self._node.prefixes:
                self._node.prefixes.pages.retention.keep(job.prompt.session, reversed(keys))
            prefilled = end.prefilled
            prefilled.MergeFrom(node.Prefilled(round=round_of(job.selections), cached_slots=saved))
            prefilled.routing_seconds, prefilled.queue_seconds = self._routing_seconds, self._began - job.arrived
            job.outbox.put_nowait(end)

    async def _through_cache(self, layers: range) -> None:
        """Runs layers that don't route, a slice at a time, from where each prompt's cached pages end."""
        cache, worker, run = self._node.prefixes, self._node.worker, partial(Slice.hand_over, layer=layers.stop)
        if cache is None:
            await self._each(self._slices([0] * len(self._jobs), layers), run)
            return
        keys = [job.prompt.page_keys(layers) for job in self._jobs]
        # The last token is always run, which is what sends the layer and gives the logits. Scoring needs all of them.
        last = layers.stop == self._node.model.checkpoint.depth
        usable = (
            [] if last and job.scored else own[: (len(lane) - 1) // PAGE_TOKENS]
            for job, own, lane in zip(self._jobs, keys, self._lanes, strict=True)
        )
        found: list[list[Page]] = await all_of(cache.find(own, layers) for own in usable)
        pairs = list(zip(self._lanes, found, strict=True))
        await all_of(worker.run(lane.load, pages, layers) for lane, pages in pairs if pages)
        await self._each(self._slices([len(pages) * PAGE_TOKENS for pages in found], layers), run)

        for i, new in enumerate(await worker.run(lambda: [lane.pages(len(pages), layers) for lane, pages in pairs])):
            if i in self._failed:
                continue
            await cache.store(keys[i], found[i] + new, len(found[i]))
            self._keys[i] += keys[i]
            self._saved[i] += (saved := len(found[i]) * PAGE_TOKENS * len(layers))
            self._node.stats.prefix_cache_hits += saved
            self._node.stats.prefix_cache_queries += len(self._lanes[i]) * len(layers)

    async def _routed(self, layers: range) -> None:
        first, slices = self._jobs[0], self._slices([0] * len(self._jobs), layers)
        for layer in first.stops:
            projections = await self._each(slices, partial(Slice.project_at, layer=layer))
            await self._on_shards(self._route(layer, await self._node.worker.run(self._queries_at, layer, projections)))
            if first.handoff or layer < first.stops[-1]:
                await self._on_shards(self._fetch(layer))
        if first.handoff:
            await self._each(slices, partial(Slice.hand_over, layer=layers.stop))

    async def _on_shards(self, work: Awaitable[object]) -> None:
        began = time.perf_counter()
        await work
        self._routing_seconds += time.perf_counter() - began

    def _slices(self, starts: list[int], layers: range) -> list[Slice]:
        return [Slice(self._node.model, p, layers.start) for p in cut(self._lanes, starts, self._node.step_tokens)]

    async def _each(self, slices: Iterable[Slice], run: Callable[[Slice], Result]) -> list[Result]:
        results, stats = [], self._node.stats
        for slice in slices:
            await self._turn()
            results.append(await self._node.worker.run(run, slice))
            stats.steps += 1
            stats.chunked_steps += any(piece.end < len(piece.lane) for piece in slice.pieces)
        return results

    def _queries_at(self, layer: int, slices: list[dict[Lane, Projection]]) -> list[Tensor]:
        queries = []
        for job, lane, memory in zip(self._jobs, self._lanes, self._memories.values(), strict=True):
            parts = [by_lane[lane] for by_lane in slices if lane in by_lane]
            whole = parts[0] if len(parts) == 1 else Projection(*map(torch.cat, zip(*parts, strict=True)))
            rows = [lane.prefix + index for index in memory.routing_indices]
            assert job.router
            queries.append(job.router.query(layer, whole, rows, memory.reductions, memory.bank.cosine).cpu())
        return queries

    async def _route(self, layer: int, vectors: list[Tensor]) -> None:
        queries = [
            node.Query(
                version=memory.version,
                top_k=max(memory.top_k, job.depth),
                reductions=memory.reductions.to_proto(),
                allowed=memory.allowed,
            )
            for job, memory in zip(self._jobs, self._memories.values(), strict=True)
        ]
        for job, hits in zip(self._jobs, await self._shards.score(layer, queries, vectors), strict=True):
            job.selections[layer] = hits

    async def _fetch(self, layer: int) -> None:
        """Gives each prompt its memory at this layer, in order of number whatever the sharding."""
        chosen = {
            i: sorted(hit.number for hit in memory.given.get(layer, self._jobs[i].selections[layer][: memory.top_k]))
            for i, memory in self._memories.items()
            if layer in memory.layers
        }
        found = await self._shards.fetch(layer, {(n, self._memories[i].version) for i in chosen for n in chosen[i]})
        if (device := self._node.model.decoder.device).type != "cpu":
            found = dict(zip(found, await self._node.worker.run(upload, list(found.values()), device), strict=True))
        for i, numbers in chosen.items():
            if missing := [number for number in numbers if number not in found]:
                self._jobs[i].outbox.put_nowait(NotFound(f"no shard has pooled K/V for passage {missing[0]}"))
                self._failed.add(i)
            self._lanes[i].memory[layer] = [found[number] for number in numbers if number in found]

    async def _outputs(self) -> list[node.PrefillResponse]:
        decoder, worker = self._node.model.decoder, self._node.worker
        handoffs = [job.handoff for job in self._jobs if job.handoff]
        ends = await worker.run(first_tokens, decoder, self._lanes, [handoff.sampling for handoff in handoffs])
        for lane, handoff, end in zip(self._lanes, handoffs, ends, strict=True):
            if (alternatives := handoff.prompt_logprobs) is not None:
                for start in range(lane.prefix + 1, len(lane), SCORED_ROWS):
                    await self._turn()
                    end.prefilled.prompt.extend(await worker.run(prompt_scores, decoder, lane, start, alternatives))
        return ends


def _send_layer(loop: asyncio.AbstractEventLoop, job: Job, layer: int, slots: Tensor) -> None:
    """On the worker's thread, so the event loop sends this layer while the next is computed.

    A lane holds this, so it mustn't hold the batch: in a cycle, the lanes' KV would wait for the collector.
    """
    if job.handoff and not job.abandoned:
        lacked = slots[min(job.handoff.held_slots[layer], len(slots) - 1) :]
        for message in pack(node.PrefillResponse(), [quantize(lacked) if job.handoff.int8 else lacked]):
            loop.call_soon_threadsafe(job.outbox.put_nowait, message)
