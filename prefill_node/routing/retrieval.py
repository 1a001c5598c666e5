"""One prompt's trips to the shards: at each router layer, from its query to its winners' pooled K/V."""

import time
from functools import partial

import numpy
from torch import Tensor

from msa_core.engine.engine import Engine
from msa_core.engine.request import NeedsMemory, Request, RouterHook
from msa_core.errors import InvalidArgument, NotFound
from msa_core.models.loader import Model
from msa_core.routing import Hit
from msa_core.runtime.tasks import all_of
from msa_core.sampling.sampler import overflow
from prefill_node.routing.layer_input import LayerInput
from prefill_node.routing.memory import Memory
from prefill_node.routing.router import Router
from prefill_node.routing.shards import Shards


class Retrieval:
    def __init__(self, request: Request, memory: Memory, engine: Engine, shards: Shards) -> None:
        self.selections: dict[int, list[Hit]] = dict(memory.given)
        # How long it has waited for the shards.
        self.seconds = 0.0
        self._request = request
        self._memory = memory
        self._engine = engine
        self._shards = shards
        self._last_router_layer = -1

    def route_with(self, router: Router) -> None:
        """Before the request is added: has it stop at each of the router's layers, with a query."""
        request, memory = self._request, self._memory
        layers = router.layers
        if not set(memory.layers) <= set(layers):
            raise InvalidArgument(f"only the router layers {list(layers)} can attend to memory")
        tokens = numpy.array(memory.routing_indices) + request.prompt.prefix_tokens
        query = partial(
            _query, self._engine.model, router, memory, request.positions(tokens), request.prompt.adapter_id
        )
        request.route_at(layers, RouterHook(tokens, query))
        self._last_router_layer = layers[-1]

    async def run(self) -> None:
        """Gives the request its memory whenever it needs any: once, and again if a preemption drops its KV."""
        while True:
            await self._answer(await self._next_need(), self._memory.top_k)

    async def rank(self, depth: int) -> None:
        """Only as far as the last router layer's scores, with at least `depth` hits at each layer."""
        depth = max(depth, self._memory.top_k)
        while (need := await self._next_need()).layer < self._last_router_layer:
            await self._answer(need, depth)
        await self._score(need, depth)

    async def _next_need(self) -> NeedsMemory:
        need = await self._request.needs.get()
        assert isinstance(need, NeedsMemory)
        return need

    async def _answer(self, need: NeedsMemory, depth: int) -> None:
        began = time.perf_counter()
        routes = need.query is not None
        homes = await self._score(need, depth) if routes else {}
        layers = [layer for layer in self._memory.layers if layer == need.layer or not routes]
        memory = dict(zip(layers, await all_of(self._fetch(layer, homes) for layer in layers), strict=True))
        whole = None
        if need.layer == self._last_router_layer:
            whole = {layer: self._attended(layer) for layer in self._memory.layers}
        self.seconds += time.perf_counter() - began
        self._engine.send(self._engine.core.take_memory, self._request, need.epoch, memory, whole)

    async def _score(self, need: NeedsMemory, depth: int) -> dict[int, int]:
        """Returns each hit's shard."""
        assert need.query is not None
        if not numpy.isfinite(need.query.numpy()).all():
            raise overflow()
        self.selections[need.layer], homes = await self._shards.score(self._memory, need.layer, need.query, depth)
        return homes

    async def _fetch(self, layer: int, homes: dict[int, int]) -> list[Tensor]:
        numbers = self._attended(layer)
        found = await self._shards.fetch(self._memory, layer, numbers, homes)
        if missing := [number for number in numbers if number not in found]:
            raise NotFound(f"no shard has pooled K/V for passage {missing[0]}")
        return [found[number] for number in numbers]

    def _attended(self, layer: int) -> list[int]:
        """In order of number, whatever the sharding."""
        hits = self._memory.given.get(layer, self.selections[layer][: self._memory.top_k])
        return sorted(hit.number for hit in hits)


def _query(
    model: Model, router: Router, memory: Memory, positions: numpy.ndarray, adapter_id: int, layer: int, hidden: Tensor
) -> Tensor:
    """On the engine's thread."""
    return router.query(LayerInput(model, layer, hidden, positions, adapter_id), memory.reductions, memory.bank.cosine)
