"""Searches keys as a memory node does, with no shard around them, for `msa doctor`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from memory_node.search.changes import Addition
from memory_node.search.key_table import KeyTable
from memory_node.search.keys import Keys
from memory_node.search.query import Query
from msa_core.routing import Hit, Reductions


def route(passages: Tensor, queries: Sequence[Tensor], top_k: int, int8: bool, device: torch.device) -> list[list[Hit]]:
    """`passages` is [passages, chunks, heads, head size], and each query is [tokens, heads, head size].

    A passage's score is the largest product of a token with a chunk, over all heads together.
    """
    count, chunks = passages.shape[:2]
    table = KeyTable(device, lambda _, numbers: [passages[number] for number in numbers])
    stored = passages.flatten(0, 1)[None]
    additions = [Addition(number, version=1, chunks=chunks) for number in range(count)]
    try:
        table.add(additions, Keys.rounded(stored) if int8 else Keys.full(stored))
        return table.search(0, [Query(vectors[:, None], 1, top_k, Reductions()) for vectors in queries])
    finally:
        table.release()
