"""Sends each call that isn't a generation to the node that suits it best, and to another if that fails."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TypeVar

from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.proto import api, node
from msa_core.routing import Selections, selections_of
from msa_core.rpc.exports import Exported, gather_exports
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import MemoryService, PrefillService, Stream
from msa_core.runtime.tasks import all_of
from msa_server.gateway.nodes import wire
from msa_server.gateway.nodes.attempts import RETRIED, Attempts, Pins
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.member import Member
from msa_server.gateway.nodes.prefill_calls import PrefillCaller, load_router
from msa_server.gateway.nodes.requests import Prompt, Urgency
from msa_server.gateway.nodes.results import Matches
from msa_server.gateway.text.words import IndexedWords

Result = TypeVar("Result")
Fitted = TypeVar("Fitted", node.FitRouterResponse, node.TuneRouterResponse)


class Dispatcher:
    def __init__(
        self, cluster: Cluster, peers: Peers, prefills: PrefillCaller, attempts: Callable[[Pins], Attempts]
    ) -> None:
        self._cluster = cluster
        self._peers = peers
        self._prefills = prefills
        self._attempts = attempts

    def memory(self, address: str) -> MemoryService:
        return self._peers.memory(address)

    async def route(self, prompt: Prompt, depth: int, urgency: Urgency) -> Selections:
        """The best `depth` passages at each router layer."""
        assert prompt.memory
        message = await wire.prompt_message(prompt)
        request = node.RouteRequest(prompt=message, depth=depth, urgency=wire.urgency_message(urgency))
        attempts = self._attempts({})
        while True:
            member = await attempts.choose("prefill", request.prompt)
            try:
                async with attempts.stage("routing"):
                    response = await self._prefills.call(
                        member, prompt.memory.bank.router, lambda prefill: prefill.route(request)
                    )
                return selections_of(response.round)
            except RETRIED as error:
                attempts.failed(error)
            await prompt.memory.shards.locate_again(request.prompt.memory)

    async def rerank(self, fingerprint: Fingerprint, words: IndexedWords, read: int | None) -> list[Matches]:
        """For each question. With `read`, passages score for what the one at that index leaves open."""
        request = wire.rerank_message(fingerprint, words, read)
        attempts = self._attempts({})
        while True:
            member = await attempts.choose("prefill")
            try:
                async with attempts.stage("reranking"):
                    response = await self._prefills.call(member, "", lambda prefill: prefill.rerank(request))
                return [Matches(matches.scores, matches.coverage) for matches in response.matches]
            except RETRIED as error:
                attempts.failed(error)

    async def warm(self, member: Member, prompt: Prompt) -> None:
        request = node.WarmRequest(prompt=await wire.prompt_message(prompt))
        await self._prefills.call(member, request.prompt.memory.bank.router, lambda prefill: prefill.warm(request))

    async def evict(self, request: node.EvictRequest) -> bool:
        """On every healthy node that caches. True if any had the session."""
        await self._cluster.probe()
        members = [*self._cluster.healthy("prefill"), *self._cluster.healthy("decode")]
        replies = await all_of(self._peers.node(member.address).evict(request) for member in members)
        return any(reply.found for reply in replies)

    async def forget_banks(self, member: Member, uuids: Iterable[str]) -> None:
        async with member.waits.waiting():
            await self._peers.node(member.address).evict(node.EvictRequest(banks=uuids))

    async def exports(self, bank: node.Bank, numbers: list[int], sources: list[str]) -> Exported:
        async with self._cluster.memory_work.waiting():
            return await gather_exports(self._peers, bank, numbers, sources)

    async def encode(self, request: node.EncodeRequest) -> node.EncodeResponse:
        """Tried once: the indexer comes back to whatever is missing."""
        return await self._once(request.bank.router, lambda prefill: prefill.encode(request))

    async def fit_router(self, request: node.FitRouterRequest, on_progress: Callable[[int], None]) -> bytes:
        replies = await self._once("", lambda prefill: _gathered(prefill.fit_router(request), on_progress))
        return b"".join(reply.data for reply in replies)

    async def tune_router(
        self, request: node.TuneRouterRequest, on_progress: Callable[[int], None]
    ) -> tuple[list[api.RouterTrial], bytes]:
        router = request.bank.router
        replies = await self._once(router, lambda prefill: _gathered(prefill.tune_router(request), on_progress))
        trials = [trial for reply in replies for trial in reply.trials]
        return trials, b"".join(reply.data for reply in replies)

    async def check_router(self, data: bytes) -> None:
        """Raises unless a prefill node can load it."""
        await self._once("", partial(load_router, data=data))

    async def _once(self, router: str, call: Callable[[PrefillService], Awaitable[Result]]) -> Result:
        member = await self._attempts({}).choose("prefill")
        return await self._prefills.call(member, router, call)


async def _gathered(responses: Stream[Fitted], on_progress: Callable[[int], None]) -> list[Fitted]:
    replies = []
    async with contextlib.aclosing(responses):
        async for response in responses:
            on_progress(response.done_tokens)
            replies.append(response)
    return replies
