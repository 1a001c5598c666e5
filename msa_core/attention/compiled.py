"""Attention on a CPU, where decoding reads the blocks in place through the compiled kernel."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from msa_core.attention.pytorch import TorchAttention, attend_long_runs
from msa_core.kernels import structures
from msa_core.kernels.library import Kernels, address
from msa_core.kv.quantization import SCALE_BYTES

HEAD_DIMS = (32, 64, 128)
# The kernel takes one query at a time. With more than this in a sequence, a copy and a matrix product are faster.
MAX_QUERIES = 16
_FORMATS = (torch.float32, torch.float16, torch.bfloat16, torch.int8)


class CompiledAttention(TorchAttention):
    def __init__(self, kernels: Kernels, block_size: int | None = None) -> None:
        super().__init__(block_size)
        self._kernels = kernels

    def paged(
        self, q: Tensor, pool: Tensor, tables: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int]
    ) -> Tensor:
        short = [queries <= MAX_QUERIES for queries in query_lengths]
        lengths = torch.tensor([keys * own for keys, own in zip(key_lengths, short, strict=True)], dtype=torch.int32)
        batch, out = Sequences(query_lengths, lengths, tables), torch.empty(q.shape, dtype=torch.float32)
        self._kernels("attend", q.float().contiguous(), q.shape[1], describe_pool(pool), batch, out)
        if not all(short):
            attend_long_runs(q, pool, tables, query_lengths, key_lengths, MAX_QUERIES, out)
        return out.to(q.dtype)


class Sequences(structures.Sequences):
    """`lengths` and `tables` are int32, and may have layers as a first dimension. Long runs of queries are left out."""

    def __init__(self, query_lengths: Sequence[int], lengths: Tensor, tables: Tensor) -> None:
        columns = [[0, *accumulate(query_lengths[:-1])], [n if n <= MAX_QUERIES else 0 for n in query_lengths]]
        self._tensors = (*torch.tensor(columns, dtype=torch.int32), lengths.contiguous(), tables.contiguous())
        super().__init__(*map(address, self._tensors), *tables.shape[-2:])


def describe_pool(pool: Tensor) -> structures.Pool:
    _, block_size, _, kv_heads, row = pool.shape
    head_dim = row - SCALE_BYTES * (pool.dtype == torch.int8)
    return structures.Pool(address(pool), _FORMATS.index(pool.dtype), block_size, kv_heads, head_dim)
