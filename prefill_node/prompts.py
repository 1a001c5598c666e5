"""Supplies the prompts that run in this node's engine: with images, the shards' memory and the shared cache's KV."""

import asyncio

from msa_core.engine.engine import Engine
from msa_core.engine.request import Request
from msa_core.engine.wire import score_prompt
from msa_core.proto import node
from msa_core.routing import round_of
from prefill_node.images import Images
from prefill_node.routing.registry import Routers
from prefill_node.routing.retrieval import Retrieval
from prefill_node.routing.shards import Shards
from prefill_node.shared_cache.tier import SharedTier
from prefill_node.wire import read_prompts_memory


class LocalSupply:
    def __init__(self, request: Request, retrieval: Retrieval | None, shared: SharedTier | None) -> None:
        # Set if it reads a bank.
        self.retrieval = retrieval
        self._request = request
        self._shared = shared

    async def run(self) -> None:
        await (self.retrieval.run() if self.retrieval else asyncio.Event().wait())

    def describe(self, prefilled: node.Prefilled) -> None:
        if self.retrieval:
            prefilled.round.CopyFrom(round_of(self.retrieval.selections))
            prefilled.routing_seconds = self.retrieval.seconds
        self.share()

    def share(self) -> None:
        """Offers other nodes what has been computed of the prompt."""
        if self._shared:
            self._shared.offer(self._request)


class LocalPrefiller:
    """An embedded decode node uses it too, in place of a handoff."""

    def __init__(self, engine: Engine, routers: Routers, shards: Shards, shared: SharedTier | None) -> None:
        self.images = Images(engine.model, engine.worker)
        self._engine = engine
        self._routers = routers
        self._shards = shards
        self._shared = shared

    async def supply(self, request: Request, start: node.Start | node.PrefillRequest) -> LocalSupply:
        score_prompt(request, start)
        return await self.prepare(request, start.prompt)

    async def prepare(self, request: Request, prompt: node.Prompt) -> LocalSupply:
        if prompt.images:
            request.images = await self.images.embed(prompt, request.caller)
        retrieval = None
        if prompt.HasField("memory"):
            memory = read_prompts_memory(prompt)
            self._routers.require_model_of(memory.bank)
            retrieval = Retrieval(request, memory, self._engine, self._shards)
            if not memory.given:
                retrieval.route_with(self._routers.of(memory.bank))
        if self._shared:
            await self._shared.load(request)
        return LocalSupply(request, retrieval, self._shared)
