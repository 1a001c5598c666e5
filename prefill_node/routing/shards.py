"""A bank's shards as one memory: scatters a batch's queries and gathers the answers."""

from collections.abc import Callable, Collection, Coroutine, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from msa_core.errors import Unavailable
from msa_core.proto import api, node
from msa_core.routing import Hit, best, hits_of
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import MemoryService
from msa_core.runtime.tasks import all_of, stream_of
from msa_core.transport.tensors import pack, unpack
from prefill_node.lru import TensorCache
from prefill_node.routing.hedging import Hedger

Result = TypeVar("Result")


class PooledCache:
    """Pooled K/V that were fetched lately. A bank's UUID and a number name content that never changes."""

    def __init__(self, capacity: int, stats: api.EngineStats) -> None:
        self.entries: TensorCache[tuple[str, int, int]] = TensorCache(capacity)
        self._stats = stats

    def find(self, bank: node.Bank, layer: int, numbers: Collection[int]) -> dict[int, Tensor]:
        found = {number: entry[0] for number in numbers if (entry := self.entries.get((bank.uuid, layer, number)))}
        self._stats.pooled_cache_queries += len(numbers)
        self._stats.pooled_cache_hits += len(found)
        return found

    def store(self, bank: node.Bank, layer: int, fetched: dict[int, Tensor]) -> None:
        for number, kv in fetched.items():
            self.entries.put((bank.uuid, layer, number), [kv])


class Reader(NamedTuple):
    """What a node reads any bank's shards with."""

    peers: Peers
    cache: PooledCache
    hedger: Hedger


class Shards:
    """Lives for one batch."""

    def __init__(self, reader: Reader, bank: node.Bank, shards: Sequence[node.Shard]) -> None:
        self._peers, self._cache, self._hedger = reader
        self._bank = bank
        self._shards = shards
        # Where scoring found each (number, version). Others, the given ones, are asked of every shard.
        self._homes: dict[tuple[int, int], int] = {}

    async def score(self, layer: int, queries: Sequence[node.Query], vectors: Sequence[Tensor]) -> list[list[Hit]]:
        """Each query's global top-k, from one call to each shard."""
        messages = pack(node.ScoreRequest(bank=self._bank, layer=layer, queries=queries), vectors)

        async def ask(shard: node.Shard) -> list[list[Hit]]:
            response = await self._any_replica(shard, lambda memory: memory.score(stream_of(messages)))
            rankings = [hits_of(selection) for selection in response.selections]
            for query, hits in zip(queries, rankings, strict=True):
                self._homes.update(((hit.number, query.version), shard.index) for hit in hits)
            return rankings

        by_shard = await all_of(map(ask, self._shards))
        return [best((rankings[i] for rankings in by_shard), query.top_k) for i, query in enumerate(queries)]

    async def fetch(self, layer: int, wanted: Collection[tuple[int, int]]) -> dict[int, Tensor]:
        """The pooled K/V of each (number, version) that exists."""
        cached = self._cache.find(self._bank, layer, {number for number, _ in wanted})

        async def ask(shard: node.Shard) -> dict[int, Tensor]:
            passages = [
                node.Wanted(number=number, version=version)
                for number, version in wanted
                if number not in cached and self._homes.get((number, version), shard.index) == shard.index
            ]
            request = node.FetchRequest(bank=self._bank, layer=layer, passages=passages)
            return await self._any_replica(shard, lambda memory: _fetch(memory, request)) if passages else {}

        fetched = {number: kv for found in await all_of(map(ask, self._shards)) for number, kv in found.items()}
        self._cache.store(self._bank, layer, fetched)
        return cached | fetched

    async def _any_replica(
        self, shard: node.Shard, call: Callable[[MemoryService], Coroutine[Any, Any, Result]]
    ) -> Result:
        try:
            return await self._hedger.first(shard.addresses, lambda address: call(self._peers.memory(address)))
        except Unavailable as error:
            raise Unavailable(f"shard {shard.index} is unavailable: {error}") from None


async def _fetch(memory: MemoryService, request: node.FetchRequest) -> dict[int, Tensor]:
    async with aclosing(memory.fetch(request)) as messages:
        head, tensors = await unpack(messages)
    return dict(zip(head.numbers, tensors, strict=True))
