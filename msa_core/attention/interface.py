"""What a backend implements.

A batch is sequences packed end to end. Each has `query_lengths[i]` queries, which are the last of
its `key_lengths[i]` slots; whatever comes before them (a prefix, memory chunks, earlier tokens) is
visible to all. A slot is one K and one V: [2, KV heads, head size].
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Packed(Protocol):
    def packed(self, q: Tensor, kv: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int]) -> Tensor:
        """`q` is [queries, heads, head size], as is the result; `kv` is [slots, *slot]."""
        ...


class Attention(Packed, Protocol):
    block_size: int

    def paged(
        self, q: Tensor, pool: Tensor, tables: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int]
    ) -> Tensor:
        """As `packed`, with the slots in `pool` [blocks, block size, *slot].

        `tables` is int32 [sequences, blocks]. Slots past a sequence's length may hold anything.
        The pool may be quantised.
        """
        ...
