"""Attention through flash-attn 2, whose causal mask aligns bottom-right, as ours does.

It knows one span of slots for each sequence. Memory and tokens are two, so a layer with memory takes two calls,
whose results are weighed by their log-sum-exps.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from msa_core.attention.metadata import PackedMetadata, PagedMetadata
from msa_core.errors import InvalidArgument
from msa_core.kernels import operators, ops, oracles
from msa_core.kernels.quantization import dequantize

PAGE_MULTIPLE = 256


class _Span(NamedTuple):
    """Consecutive slots of each run's row of the block tables."""

    starts: Tensor  # [runs], each at the start of a block
    lengths: Tensor  # [runs]
    longest: int
    causal: bool


class FlashAttention:
    name = "flash"
    capturable = False

    def __init__(self, block_size: int | None = None) -> None:
        import flash_attn

        self._library = flash_attn
        self.block_size = block_size or PAGE_MULTIPLE
        if self.block_size % PAGE_MULTIPLE:
            raise InvalidArgument(f"flash-attn needs a block size divisible by {PAGE_MULTIPLE}, not {block_size}")

    def store(self, kv: Tensor, cache: Tensor, slots: Tensor) -> None:
        if ops.has_triton(cache.device):
            operators.store_kv(kv, cache, slots)
        else:
            oracles.store_kv(kv, cache, slots)

    def paged(self, q: Tensor, cache: Tensor, layer: int, metadata: PagedMetadata) -> Tensor:
        longest = max(1, *(run.token_length for run in metadata.host_runs))
        tokens = _Span(metadata.token_starts, metadata.token_lengths, longest, causal=True)
        out, lse = self._attend(q, cache, metadata, tokens)
        longest = max(metadata.host_memory_lengths[layer])
        if not longest:
            return out
        memory = _Span(torch.zeros_like(tokens.starts), metadata.memory_lengths[layer], longest, causal=False)
        memory_out, memory_lse = self._attend(q, cache, metadata, memory)
        # Where a run has no keys, flash-attn gives a log-sum-exp of +inf, and not -inf.
        memory_share = torch.where(memory_lse.isfinite(), (memory_lse - lse).sigmoid(), 0)
        return torch.lerp(out.float(), memory_out.float(), memory_share[..., None]).to(q.dtype)

    def packed(self, q: Tensor, kv: Tensor, metadata: PackedMetadata) -> Tensor:
        longest = max(metadata.lengths)
        out: Tensor = self._library.flash_attn_varlen_func(
            q,
            *kv.unbind(1),
            cu_seqlens_q=metadata.starts,
            cu_seqlens_k=metadata.starts,
            max_seqlen_q=longest,
            max_seqlen_k=longest,
            causal=True,
        )
        return out

    def _attend(self, q: Tensor, cache: Tensor, metadata: PagedMetadata, span: _Span) -> tuple[Tensor, Tensor]:
        """The result, and its log-sum-exp [tokens, heads]."""
        tables = self._tables(metadata, span)
        if cache.dtype == torch.int8:
            # flash-attn takes only the model's precision, so it gets a copy of the blocks that it reads.
            cache = dequantize(cache[tables.flatten()], q.dtype)
            tables = torch.arange(len(cache), dtype=torch.int32, device=q.device).view_as(tables)
        k, v = cache.unbind(2)
        if metadata.max_query_length == 1:
            out, lse = self._library.flash_attn_with_kvcache(
                q[:, None], k, v, cache_seqlens=span.lengths, block_table=tables, return_softmax_lse=True
            )
            return out[:, 0], lse[..., 0]
        out, lse, _ = self._library.flash_attn_varlen_func(
            q,
            k,
            v,
            cu_seqlens_q=metadata.query_starts,
            cu_seqlens_k=functional.pad(span.lengths.cumsum(0, dtype=torch.int32), (1, 0)),
            max_seqlen_q=metadata.max_query_length,
            max_seqlen_k=span.longest,
            causal=span.causal,
            block_table=tables,
            return_attn_probs=True,
        )
        return out, lse.T

    def _tables(self, metadata: PagedMetadata, span: _Span) -> Tensor:
        """The span's blocks: [runs, as many as the longest has]."""
        offsets = torch.arange(-(-span.longest // self.block_size), device=span.starts.device)
        columns = span.starts[:, None] // self.block_size + offsets
        last = metadata.block_tables.shape[1] - 1
        return metadata.block_tables[metadata.table_rows[:, None], columns.clamp(max=last)]
