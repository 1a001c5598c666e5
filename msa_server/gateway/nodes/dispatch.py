"""Sends each call that isn't a generation to the node that suits it best, and to another if that fails."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from msa_core.proto import node
from msa_core.routing import Selections, hits_of, selections_of
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import MemoryService, PrefillService, Stream
from msa_core.runtime.tasks import all_of
from msa_core.transport.exports import Exported, gather_exports
from msa_server.gateway.nodes import wire
from msa_server.gateway.nodes.affinity import tokens_of
from msa_server.gateway.nodes.attempts import RETRIED, Attempts, Pins
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.member import Member
from msa_server.gateway.nodes.requests import Memory, Prompt, Urgency
from msa_server.gateway.nodes.results import Retrieved
from msa_server.gateway.nodes.throttle import Throttle

Result = TypeVar("Result")


class Dispatcher:
    def __init__(
        self, cluster: Cluster, peers: Peers, attempts: Callable[[Pins], Attempts], throttle: Throttle
    ) -> None:
        self._throttle = throttle
        self._cluster = cluster
        self._peers = peers
        self._attempts = attempts

    def memory(self, address: str) -> MemoryService:
        return self._peers.memory(address)

    async def route(self, prompt: Prompt, depth: int, urgency: Urgency) -> Selections:
        """The best `depth` passages at each router layer."""
        assert prompt.memory
        shards = prompt.memory.shards
        message = await wire.prompt_message(prompt)
        request = node.RouteRequest(prompt=message, depth=depth, urgency=wire.urgency_message(urgency))
        response = await self._on_any_prefill(
            "routing",
            lambda prefill: prefill.route(request),
            tokens_of(message),
            before_retry=lambda: shards.locate_again(request.prompt.memory),
            prompt=request.prompt,
        )
        return selections_of(response.round)

    async def retrieve(self, memory: Memory, text: str, terms: Sequence[int]) -> Retrieved:
        """An adapted bank's best `memory.top_k` passages of each kind. Without `text`, only by terms."""
        request = node.RetrieveRequest(
            memory=wire.memory_message(memory), text=text, terms=node.Terms(hashes=terms), caller=wire.caller()
        )
        await memory.shards.locate(request.memory)
        response = await self._on_any_prefill(
            "routing",
            lambda prefill: prefill.retrieve(request),
            _tokens_in([text]),
            before_retry=lambda: memory.shards.locate_again(request.memory),
        )
        return Retrieved(hits_of(response.by_meaning), hits_of(response.by_terms))

    async def rerank(self, reranker: str, pin: str, question: str, passages: Sequence[str]) -> node.RerankResponse:
        request = node.RerankRequest(
            reranker=reranker, pin=pin, question=question, passages=passages, caller=wire.caller()
        )
        return await self._on_any_prefill("reranking", lambda prefill: prefill.rerank(request), _tokens_in(passages))

    async def embed(self, encoder: str, pin: str, texts: Sequence[str], questions: bool) -> node.EmbedResponse:
        request = node.EmbedRequest(encoder=encoder, pin=pin, texts=texts, questions=questions, caller=wire.caller())
        return await self._on_any_prefill("embedding", lambda prefill: prefill.embed(request), _tokens_in(texts))

    async def warm(self, member: Member, prompt: Prompt) -> None:
        request = node.WarmRequest(prompt=await wire.prompt_message(prompt))
        await self._on_prefill(member, lambda prefill: prefill.warm(request), tokens_of(request.prompt))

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

    async def encode(self, request: node.EncodeRequest, earlier: asyncio.Future[int] | None) -> node.EncodeResponse:
        """Its appends follow those of the `earlier` call. Tried once: the indexer comes back to whatever is missing."""

        async def requests() -> Stream[node.EncodeRequest]:
            yield request
            if earlier:
                await asyncio.shield(earlier)

        member = await self._attempts({}).choose("prefill")
        contents = request.passages.values()
        tokens = sum(len(each.token_ids) for each in contents) + _tokens_in(each.text for each in contents)
        return await self._on_prefill(member, lambda prefill: prefill.encode(requests()), tokens)

    async def _on_any_prefill(
        self,
        stage: str,
        call: Callable[[PrefillService], Awaitable[Result]],
        tokens: int,
        before_retry: Callable[[], Awaitable[None]] | None = None,
        prompt: node.Prompt | None = None,
    ) -> Result:
        """A node that has cached some of `prompt` is preferred."""
        attempts = self._attempts({})
        while True:
            async with self._throttle.prompting():
                member = await attempts.choose("prefill", prompt)
                try:
                    async with attempts.stage(stage):
                        return await self._on_prefill(member, call, tokens)
                except RETRIED as error:
                    attempts.failed(error)
            if before_retry:
                await before_retry()

    async def _on_prefill(
        self, member: Member, call: Callable[[PrefillService], Awaitable[Result]], tokens: int
    ) -> Result:
        with self._cluster.calling(member, tokens):
            async with member.waits.waiting():
                return await call(self._peers.prefill(member.address))


def _tokens_in(texts: Iterable[str]) -> int:
    """Roughly, since only the node has its encoders' tokenizers."""
    return 1 + sum(map(len, texts)) // 4
