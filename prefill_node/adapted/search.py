"""Asks an adapted bank's shards for their best passages, by meaning and by terms at once."""

import math
from collections.abc import Sequence

from msa_core.proto import node
from msa_core.routing import Hit, best, hits_of, selection_of
from msa_core.runtime.tasks import all_of
from prefill_node.adapted.encoders import LAYER, Encoders
from prefill_node.routing.memory import Memory
from prefill_node.routing.shards import Shards


class Search:
    def __init__(self, encoders: Encoders, shards: Shards) -> None:
        self._encoders = encoders
        self._shards = shards

    async def retrieve(self, memory: Memory, text: str, terms: node.Terms, caller: int) -> node.RetrieveResponse:
        by_meaning, by_terms = await all_of([self._by_meaning(memory, text, caller), self._by_terms(memory, terms)])
        return node.RetrieveResponse(by_meaning=selection_of(LAYER, by_meaning), by_terms=selection_of(LAYER, by_terms))

    async def _by_meaning(self, memory: Memory, text: str, caller: int) -> list[Hit]:
        if not memory.bank.encoder or not text:
            return []
        query = await self._encoders.query(memory.bank, text, caller)
        return (await self._shards.score(memory, LAYER, query, memory.top_k)).hits

    async def _by_terms(self, memory: Memory, terms: node.Terms) -> list[Hit]:
        query = node.CountRequest(bank=memory.bank, version=memory.version, allowed=memory.allowed, terms=terms)
        counts = await self._shards.each(memory, lambda replica: replica.count(query))
        having = [sum(by_shard) for by_shard in zip(*(own.having for own in counts), strict=True)]
        if not any(having):
            return []
        passages = sum(own.passages for own in counts)
        mean_length = sum(own.length for own in counts) / passages
        weights = _weights(having, passages)
        request = node.MatchRequest(query=query, weights=weights, mean_length=mean_length, top_k=memory.top_k)
        matches = await self._shards.each(memory, lambda replica: replica.match(request))
        return best((hits_of(own.selection) for own in matches), memory.top_k)


def _weights(having: Sequence[int], passages: int) -> list[float]:
    """Inverse document frequencies that sum to 1. A term that no passage has weighs as the rarest that one can have."""
    counts = [max(1, count) for count in having]
    rarities = [math.log1p((passages - count + 0.5) / (count + 0.5)) for count in counts]
    total = sum(rarities)
    return [rarity / total for rarity in rarities]
