"""Attention on a GPU through our Triton kernels, which read the cache's blocks in place."""

from torch import Tensor

from msa_core.attention.interface import DEFAULT_BLOCK_SIZE
from msa_core.attention.metadata import PackedMetadata, PagedMetadata
from msa_core.kernels import operators


class TritonAttention:
    name = "triton"
    capturable = True

    def __init__(self, block_size: int | None = None) -> None:
        self.block_size = block_size or DEFAULT_BLOCK_SIZE

    def store(self, kv: Tensor, cache: Tensor, slots: Tensor) -> None:
        operators.store_kv(kv, cache, slots)

    def paged(self, q: Tensor, cache: Tensor, layer: int, metadata: PagedMetadata) -> Tensor:
        return operators.paged_attention(
            q,
            cache,
            metadata.query_starts,
            metadata.table_rows,
            metadata.token_starts,
            metadata.token_lengths,
            metadata.memory_lengths[layer],
            metadata.block_tables,
            metadata.max_query_length,
        )

    def packed(self, q: Tensor, kv: Tensor, metadata: PackedMetadata) -> Tensor:
        return operators.packed_attention(q, kv, metadata.starts)
