"""Sends each call to the node that suits it best, to another if that fails, and supplies a router that it lacks."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import TypeVar

from msa_core.errors import RouterMissing
from msa_core.proto import api, node
from msa_core.rpc.exports import Exported, gather_exports
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import MemoryService, PrefillService, Stream, pieces
from msa_core.runtime.tasks import all_of, stream_of
from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.nodes.affinity import Affinity
from msa_server.gateway.nodes.attempts import RETRIED, Attempts, Pins, Refresh
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.decode_stream import DecodeStream
from msa_server.gateway.nodes.feeds import Feeds
from msa_server.gateway.nodes.generation import Family, Generation
from msa_server.gateway.nodes.member import Member
from msa_server.gateway.nodes.pacer import Pacer
from msa_server.gateway.settings import GatewaySettings

Result = TypeVar("Result")
Fitted = TypeVar("Fitted", node.FitRouterResponse, node.TuneRouterResponse)


class Dispatcher:
    def __init__(self, cluster: Cluster, peers: Peers, catalog: Database, settings: GatewaySettings) -> None:
        self.affinity = Affinity()
        self._cluster = cluster
        self._peers = peers
        self._catalog = catalog
        self._settings = settings
        self._feeds = Feeds(peers)
        self._pacer = Pacer()

    def memory(self, address: str) -> MemoryService:
        return self._peers.memory(address)

    async def evict(self, request: node.EvictRequest) -> bool:
        """On every healthy node that caches. True if any had the session."""
        await self._cluster.probe()
        members = [*self._cluster.healthy("prefill"), *self._cluster.healthy("decode")]
        replies = await all_of(self._peers.node(member.address).evict(request) for member in members)
        return any(reply.found for reply in replies)

    async def forget_banks(self, member: Member, uuids: Iterable[str]) -> None:
        async with member.waits.waiting():
            await self._peers.node(member.address).evict(node.EvictRequest(banks=uuids))

    async def warm(self, member: Member, prompt: node.Prompt) -> None:
        await self._on_prefill(
            member, prompt.memory.bank, lambda prefill: prefill.warm(node.WarmRequest(prompt=prompt))
        )

    async def exports(self, bank: node.Bank, numbers: list[int], sources: list[str]) -> Exported:
        async with self._cluster.memory_work.waiting():
            return await gather_exports(self._peers, bank, numbers, sources)

    async def encode(self, request: node.EncodeRequest) -> node.EncodeResponse:
        """Tried once: the indexer comes back to whatever is missing."""
        member = await self._attempts().choose("prefill", None)
        return await self._on_prefill(member, request.bank, lambda prefill: prefill.encode(request))

    async def fit_router(self, request: node.FitRouterRequest, on_progress: Callable[[int], None]) -> bytes:
        replies = await self._fitted(node.Bank(), lambda prefill: prefill.fit_router(request), on_progress)
        return b"".join(reply.data for reply in replies)

    async def tune_router(
        self, request: node.TuneRouterRequest, on_progress: Callable[[int], None]
    ) -> tuple[list[api.RouterTrial], bytes]:
        replies = await self._fitted(request.bank, lambda prefill: prefill.tune_router(request), on_progress)
        return [trial for reply in replies for trial in reply.trials], b"".join(reply.data for reply in replies)

    async def check_router(self, data: bytes) -> None:
        """Raises unless a prefill node can load it."""
        await self._on_prefill(await self._attempts().choose("prefill", None), node.Bank(), partial(_load, data=data))

    async def route(
        self, prompt: node.Prompt, depth: int, urgency: node.Urgency | None = None, refresh: Refresh | None = None
    ) -> api.Round:
        request = node.RouteRequest(prompt=prompt, depth=depth, urgency=urgency)
        return (await self._retried("routing", lambda prefill: prefill.route(request), request.prompt, refresh)).round

    async def rerank(self, request: node.RerankRequest) -> node.RerankResponse:
        return await self._retried("reranking", lambda prefill: prefill.rerank(request))

    @contextlib.asynccontextmanager
    async def generate(
        self, start: node.Start, refresh: Refresh | None = None, pins: Pins | None = None
    ) -> AsyncIterator[Generation]:
        """A generation whose prompt is prefilled. Leaving the block ends it and its forks on every node.

        The rounds of one request are given the same `pins`.
        """
        attempts = partial(self._attempts, refresh, {} if pins is None else pins)
        family = Family(self._open, attempts, self._settings.stream_tokens, self._pacer)
        try:
            generation = Generation(start, family)
            await generation.prefill()
            yield generation
            for member in list(family.members):
                await member.drain()
        finally:
            await family.close()

    async def _open(
        self, start: node.Start, attempts: Attempts, stack: contextlib.AsyncExitStack
    ) -> tuple[DecodeStream, node.Prefilled]:
        decode, prefill = [await attempts.choose(role, start.prompt) for role in ("decode", "prefill")]
        stack.enter_context(self._cluster.calling(decode))
        start.prefill_address = prefill.address

        async def begin(_: PrefillService) -> tuple[DecodeStream, node.Prefilled]:
            stream = await stack.enter_async_context(DecodeStream.open(decode, self._feeds, start))
            return stream, (await stream.next()).prefilled

        begun = await self._on_prefill(prefill, start.prompt.memory.bank, begin)
        attempts.pin(decode, prefill)
        return begun

    def _attempts(
        self, refresh: Refresh | None = None, pins: Pins | None = None, near: Member | None = None
    ) -> Attempts:
        return Attempts(self._cluster, self.affinity, self._settings, refresh, {} if pins is None else pins, near)

    async def _retried(
        self,
        stage: str,
        call: Callable[[PrefillService], Awaitable[Result]],
        prompt: node.Prompt | None = None,
        refresh: Refresh | None = None,
    ) -> Result:
        attempts = self._attempts(refresh)
        while True:
            member = await attempts.choose("prefill", prompt)
            try:
                async with attempts.stage(stage):
                    return await self._on_prefill(member, prompt.memory.bank if prompt else node.Bank(), call)
            except RETRIED as error:
                await attempts.failed(error, prompt)

    async def _fitted(
        self, bank: node.Bank, call: Callable[[PrefillService], Stream[Fitted]], on_progress: Callable[[int], None]
    ) -> list[Fitted]:
        async def gather(prefill: PrefillService) -> list[Fitted]:
            replies = []
            async with contextlib.aclosing(call(prefill)) as responses:
                async for response in responses:
                    on_progress(response.done_tokens)
                    replies.append(response)
            return replies

        return await self._on_prefill(await self._attempts().choose("prefill", None), bank, gather)

    async def _on_prefill(
        self, member: Member, bank: node.Bank, call: Callable[[PrefillService], Awaitable[Result]]
    ) -> Result:
        prefill = self._peers.prefill(member.address)
        with self._cluster.calling(member):
            async with member.waits.waiting():
                try:
                    return await call(prefill)
                except RouterMissing:
                    data = await self._catalog.read(banks.router, bank.router)
                await _load(prefill, data)
                return await call(prefill)


async def _load(prefill: PrefillService, data: bytes) -> None:
    await prefill.load_router(stream_of(node.LoadRouterRequest(data=piece) for piece in pieces(data)))
