"""Attention through flash-attn 2, whose causal mask aligns bottom-right, as ours does."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from msa_core.errors import InvalidArgument
from msa_core.kv.quantization import dequantize

PAGE_MULTIPLE = 256


class FlashAttention:
    def __init__(self, block_size: int | None = None) -> None:
        import flash_attn

        self._library = flash_attn
        self.block_size = block_size or PAGE_MULTIPLE
        if self.block_size % PAGE_MULTIPLE:
            raise InvalidArgument(f"flash-attn needs a block size divisible by {PAGE_MULTIPLE}, not {block_size}")

    def packed(self, q: Tensor, kv: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int]) -> Tensor:
        return self._varlen(q, kv, None, query_lengths, key_lengths)

    def paged(
        self, q: Tensor, pool: Tensor, tables: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int]
    ) -> Tensor:
        if pool.dtype == torch.int8:  # It takes only the model's precision, so it gets a copy of the blocks it reads.
            used, places = tables.unique(return_inverse=True)
            pool, tables = dequantize(pool[used], q.dtype), places.to(tables.dtype)
        if len(q) > len(query_lengths):
            return self._varlen(q, pool, tables, query_lengths, key_lengths)
        out: Tensor = self._library.flash_attn_with_kvcache(
            q[:, None], *pool.unbind(-3), cache_seqlens=_int32(key_lengths, q), block_table=tables, causal=True
        )
        return out[:, 0]

    def _varlen(
        self, q: Tensor, kv: Tensor, tables: Tensor | None, query_lengths: Sequence[int], key_lengths: Sequence[int]
    ) -> Tensor:
        out: Tensor = self._library.flash_attn_varlen_func(
            q,
            *kv.unbind(-3),
            cu_seqlens_q=_int32([0, *accumulate(query_lengths)], q),
            cu_seqlens_k=_int32([0, *accumulate(key_lengths)], q),
            max_seqlen_q=max(query_lengths),
            max_seqlen_k=max(key_lengths),
            causal=True,
            block_table=tables,
        )
        return out


def _int32(values: Sequence[int], beside: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=beside.device)
