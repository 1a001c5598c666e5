"""Sends each call to the node that suits it best, and supplies a router when a node lacks it."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from msa_core.errors import RouterMissing
from msa_core.proto import api, node
from msa_core.rpc.exports import Exported, gather_exports
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import FRAME_BYTES, MemoryService, PrefillService
from msa_core.tasks import all_of, stream_of
from msa_server.gateway.affinity import Affinity
from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.cluster import Cluster, Member
from msa_server.gateway.generation import Generation

Result = TypeVar("Result")


class Dispatcher:
    def __init__(self, cluster: Cluster, peers: Peers, catalog: Database) -> None:
        self._cluster = cluster
        self._peers = peers
        self._catalog = catalog
        self.affinity = Affinity()

    def memory(self, address: str) -> MemoryService:
        return self._peers.memory(address)

    async def evict(self, request: node.EvictRequest) -> bool:
        """On every healthy node that caches. True if any had the session."""
        await self._cluster.probe()
        members = [*self._cluster.healthy("prefill"), *self._cluster.healthy("decode")]
        replies = await all_of(self._peers.node(member.address).evict(request) for member in members)
        return any(reply.found for reply in replies)

    async def warm(self, member: Member, prompt: node.Prompt) -> None:
        await self._peers.prefill(member.address).warm(node.WarmRequest(prompt=prompt))

    async def exports(self, bank: node.Bank, numbers: list[int]) -> Exported:
        return await gather_exports(self._peers, bank, numbers, [m.address for m in self._cluster.healthy("memory")])

    async def encode(self, request: node.EncodeRequest) -> node.EncodeResponse:
        return await self._on_prefill(request.bank, lambda _, prefill: prefill.encode(request))

    async def route(self, prompt: node.Prompt, depth: int, urgency: node.Urgency | None = None) -> api.Round:
        request = node.RouteRequest(prompt=prompt, depth=depth, urgency=urgency)
        return (await self._on_prefill(prompt.memory.bank, lambda _, prefill: prefill.route(request), prompt)).round

    async def fit_router(self, request: node.FitRouterRequest, on_progress: Callable[[int], None]) -> bytes:
        async def fit(_: str, prefill: PrefillService) -> bytes:
            data = bytearray()
            async with contextlib.aclosing(prefill.fit_router(request)) as responses:
                async for response in responses:
                    on_progress(response.done_tokens)
                    data += response.data
            return bytes(data)

        return await self._on_prefill(node.Bank(), fit)

    @contextlib.asynccontextmanager
    async def generate(self, start: node.Start) -> AsyncIterator[Generation]:
        """A generation whose prompt is prefilled. Leaving the block ends it on every node."""
        decode = self.affinity.choose(await self._cluster.require("decode"), start.prompt)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._cluster.calling(decode))

            async def begin(prefill_address: str, _: PrefillService) -> Generation:
                start.prefill_address = prefill_address
                generation = Generation(self._peers.decode(decode.address), start)
                stack.push_async_callback(generation.close)
                await generation.prefill()
                return generation

            generation = await self._on_prefill(start.prompt.memory.bank, begin, start.prompt)
            yield generation
            await generation.drain()

    async def _on_prefill(
        self,
        bank: node.Bank,
        call: Callable[[str, PrefillService], Awaitable[Result]],
        prompt: node.Prompt | None = None,
    ) -> Result:
        member = self.affinity.choose(await self._cluster.require("prefill"), prompt)
        prefill = self._peers.prefill(member.address)
        with self._cluster.calling(member):
            try:
                return await call(member.address, prefill)
            except RouterMissing:
                data = await self._catalog.read(banks.router, bank.router)
            pieces = (data[start : start + FRAME_BYTES] for start in range(0, len(data), FRAME_BYTES))
            await prefill.load_router(stream_of(node.LoadRouterRequest(data=piece) for piece in pieces))
            return await call(member.address, prefill)
