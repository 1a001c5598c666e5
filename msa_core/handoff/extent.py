"""Which of a prompt's slots pass between two ranks."""

from typing import NamedTuple

import numpy

from msa_core.kv.cache import KVCache, slots_of
from msa_core.kv.parts import KVPart, overlap
from msa_core.transport.rows import Rows


class Extent(NamedTuple):
    """Where a prompt's KV lies in one node's pool."""

    memory_blocks: list[int]
    token_blocks: list[int]
    # By layer, the first tokens, which the decode node has already.
    held_tokens: list[int]
    tokens: int

    def rows(self, cache: KVCache, other: KVPart, layer: int, memory_slots: int) -> Rows:
        """What this rank's cache and the other rank both hold: of the memory, and then of the tokens."""
        size = cache.layout.block_size
        held = self.held_tokens[layer]
        places = numpy.concatenate([numpy.arange(memory_slots), numpy.arange(held, self.tokens)])
        slots = numpy.concatenate(
            [slots_of(self.memory_blocks, size, 0, memory_slots), slots_of(self.token_blocks, size, held, self.tokens)]
        )
        shared = cache.part.holds(places) & other.holds(places)
        return cache.rows(layer, slots[shared], overlap(cache.part.heads, other.heads))


def ticket_for(handoff: str, decode_rank: int) -> str:
    return f"{handoff}/{decode_rank}"
