"""A bank's shards as one memory: scatters a batch's queries and gathers the answers."""

from collections.abc import Callable, Coroutine, Hashable
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from msa_core.errors import Unavailable
from msa_core.proto import node
from msa_core.routing import Hit, best, hits_of
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import MemoryService
from msa_core.runtime.tasks import all_of, stream_of
from msa_core.transport.offers import receive
from msa_core.transport.receiver import Receiver
from msa_core.transport.tensors import pack, tensor_of
from prefill_node.routing.coalescer import Coalescer
from prefill_node.routing.hedging import Hedger
from prefill_node.routing.memory import Memory
from prefill_node.routing.pooled_cache import PooledCache

Result = TypeVar("Result")


class Ranking(NamedTuple):
    hits: list[Hit]
    # By number, the shard that has the passage.
    homes: dict[int, int]


class _Query(NamedTuple):
    memory: Memory
    layer: int
    vectors: Tensor
    top_k: int


class _Wanted(NamedTuple):
    memory: Memory
    layer: int
    numbers: list[int]
    homes: dict[int, int]


class Shards:
    def __init__(self, peers: Peers, receiver: Receiver, cache: PooledCache) -> None:
        self.cache = cache
        self.hedger = Hedger()
        self._peers = peers
        self._receiver = receiver
        self._scores = Coalescer("score batch", self._score)
        self._fetches = Coalescer("fetch batch", self._fetch)

    async def score(self, memory: Memory, layer: int, vectors: Tensor, top_k: int) -> Ranking:
        """The top-k of the whole bank."""
        return await self._scores.submit(_call_key(memory, layer), _Query(memory, layer, vectors, top_k))

    async def fetch(self, memory: Memory, layer: int, numbers: list[int], homes: dict[int, int]) -> dict[int, Tensor]:
        """The pooled K/V of those that exist, and perhaps of others. One with no home is asked of every shard."""
        return await self._fetches.submit(_call_key(memory, layer), _Wanted(memory, layer, numbers, homes))

    async def each(self, memory: Memory, call: Callable[[MemoryService], Coroutine[Any, Any, Result]]) -> list[Result]:
        """Makes the call on some replica of every shard."""
        return await all_of(
            self._any_replica(shard, lambda address: call(self._peers.memory(address))) for shard in memory.shards
        )

    async def _score(self, batch: list[_Query]) -> list[Ranking]:
        memory, layer = batch[0].memory, batch[0].layer
        filters = list(dict.fromkeys(query.memory.allowed for query in batch if query.memory.allowed is not None))
        head = node.ScoreRequest(bank=memory.bank, layer=layer, queries=(_query_message(q, filters) for q in batch))
        bitmaps = (torch.frombuffer(bytearray(bits + b"\0"), dtype=torch.int8) for bits in filters)
        messages = pack(head, [*(query.vectors for query in batch), *bitmaps])

        async def ask(shard: node.Shard) -> list[list[Hit]]:
            response = await self._any_replica(
                shard, lambda address: self._peers.memory(address).score(stream_of(messages))
            )
            return [hits_of(selection) for selection in response.selections]

        by_shard = await all_of(map(ask, memory.shards))
        rankings = []
        for index, query in enumerate(batch):
            own = [by_query[index] for by_query in by_shard]
            homes = {hit.number: shard.index for shard, hits in zip(memory.shards, own, strict=True) for hit in hits}
            rankings.append(Ranking(best(own, query.top_k), homes))
        return rankings

    async def _fetch(self, batch: list[_Wanted]) -> list[dict[int, Tensor]]:
        memory, layer = batch[0].memory, batch[0].layer
        homes = {(number, w.memory.version): w.homes.get(number) for w in batch for number in w.numbers}
        cached = self.cache.find(memory.bank.uuid, layer, {number for number, _ in homes})

        async def ask(shard: node.Shard) -> dict[int, Tensor]:
            passages = [
                node.Wanted(number=number, version=version)
                for (number, version), home in homes.items()
                if number not in cached and home in (None, shard.index)
            ]
            request = node.FetchRequest(bank=memory.bank, layer=layer, passages=passages, pulls=True)
            return await self._any_replica(shard, partial(self._fetch_from, request)) if passages else {}

        fetched = {number: kv for found in await all_of(map(ask, memory.shards)) for number, kv in found.items()}
        self.cache.store(memory.bank.uuid, layer, fetched)
        return [cached | fetched] * len(batch)

    async def _fetch_from(self, request: node.FetchRequest, address: str) -> dict[int, Tensor]:
        async with aclosing(self._peers.memory(address).fetch(request)) as messages:
            head, tensors = await receive(self._receiver, address, messages)
        return dict(zip(head.numbers, map(tensor_of, tensors), strict=True))

    async def _any_replica(self, shard: node.Shard, call: Callable[[str], Coroutine[Any, Any, Result]]) -> Result:
        """`call` takes a replica's address."""
        try:
            return await self.hedger.first(shard.addresses, call)
        except Unavailable as error:
            raise Unavailable(f"shard {shard.index} is unavailable: {error}") from None


def _call_key(memory: Memory, layer: int) -> Hashable:
    return (memory.bank.uuid, layer, *(shard.index for shard in memory.shards))


def _query_message(query: _Query, filters: list[bytes]) -> node.Query:
    memory = query.memory
    filter = None if memory.allowed is None else filters.index(memory.allowed)
    return node.Query(version=memory.version, top_k=query.top_k, reductions=memory.reductions.to_proto(), filter=filter)
