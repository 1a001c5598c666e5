"""Searches keys as a memory node does, with no shard around them, for `msa doctor`."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from memory_node.search.changes import Addition
from memory_node.search.key_table import KeyTable
from memory_node.search.keys import Keys
from memory_node.search.query import Query
from msa_core.routing import Hit, Reductions

# More than any cache of the device holds.
_CPU_KEY_BYTES = 256 << 20
_GPU_KEY_BYTES = 1 << 30
_MOST_KEYS = 1 << 19
_BLOCK = 4096
_SCANS = 5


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


def keys_per_second(key: tuple[int, int], dtype: torch.dtype, query_tokens: int, device: torch.device) -> float:
    """Of one query's scan of random keys of the shape (heads, head size). A CPU holds them in int8, as a node does."""
    on_cpu = device.type == "cpu"
    count = min(_MOST_KEYS, (_CPU_KEY_BYTES if on_cpu else _GPU_KEY_BYTES // dtype.itemsize) // (key[0] * key[1]))
    block = torch.randn(1, _BLOCK, *key).to(dtype)
    # Only the first block is large enough to hold the best key, so that the copies after it don't tie with it.
    faint = block / 2
    first_keys, later_keys = (Keys.rounded(each) if on_cpu else Keys.full(each) for each in (block, faint))
    table = KeyTable(
        device, lambda _, numbers: [(faint if n >= _BLOCK else block)[0, n % _BLOCK, None] for n in numbers]
    )
    try:
        for first in range(0, count, _BLOCK):
            additions = [Addition(number, version=1, chunks=1) for number in range(first, first + _BLOCK)]
            table.add(additions, later_keys if first else first_keys)
        query = Query(torch.randn(query_tokens, 1, *key), 1, 1, Reductions())
        table.search(0, [query])
        began = time.perf_counter()
        for _ in range(_SCANS):
            table.search(0, [query])
        return _SCANS * count / (time.perf_counter() - began)
    finally:
        table.release()
