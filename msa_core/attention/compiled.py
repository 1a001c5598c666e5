"""Attention on a CPU, through the compiled kernel, which reads the blocks in place."""

import numpy
import torch
from torch import Tensor

from msa_core.attention.metadata import PagedMetadata
from msa_core.attention.pytorch import TorchAttention
from msa_core.kernels import structures
from msa_core.kernels.library import Kernels, address
from msa_core.kernels.quantization import SCALE_BYTES

HEAD_DIMS = (32, 64, 128)
# With more queries in a run, PyTorch is faster in half precision, for which it has a processor's matrix unit.
_HALF_PRECISION_QUERIES = 16
_FORMATS = (torch.float32, torch.float16, torch.bfloat16, torch.int8)


class CompiledAttention(TorchAttention):
    name = "compiled"

    def __init__(self, kernels: Kernels, block_size: int | None = None) -> None:
        super().__init__(block_size)
        self._kernels = kernels

    def paged(self, q: Tensor, cache: Tensor, layer: int, metadata: PagedMetadata) -> Tensor:
        if q.dtype != torch.float32 and metadata.max_query_length > _HALF_PRECISION_QUERIES:
            return super().paged(q, cache, layer, metadata)
        out = torch.empty(q.shape, dtype=torch.float32)
        batch = describe_batch(metadata, layer)
        self._kernels("attend", q.float().contiguous(), q.shape[1], describe_pool(cache), batch, out)
        return out.to(q.dtype)


def attend_both_ways(kernels: Kernels, q: Tensor, queries: list[int], kv: Tensor, lengths: list[int]) -> Tensor:
    """For an encoder: each text has so many `queries`, which see all of its `lengths` slots of `kv`. In float32."""
    query_starts, starts = (numpy.cumsum([0, *counts], dtype=numpy.int32) for counts in (queries, lengths))
    sizes, zeros = numpy.array(lengths, numpy.int32), numpy.zeros(len(lengths), numpy.int32)
    # To the kernel, `kv` is a pool of one block, which is all of one block table.
    columns = (query_starts, zeros, starts, sizes, zeros, zeros)
    tensors = [torch.from_numpy(column) for column in columns]
    batch = structures.Batch(None, *map(address, tensors), len(lengths), 1, causal=False)
    out = torch.empty_like(q)
    kernels("attend", q, q.shape[1], describe_pool(kv[None]), batch, out)
    return out


def describe_batch(metadata: PagedMetadata, layer: int) -> structures.Batch:
    """The batch at `layer`. It points into the metadata's tensors, so the caller must keep those."""
    return structures.Batch(
        address(metadata.slots),
        address(metadata.query_starts),
        address(metadata.table_rows),
        address(metadata.token_starts),
        address(metadata.token_lengths),
        address(metadata.memory_lengths[layer]),
        address(metadata.block_tables),
        metadata.table_rows.shape[0],
        metadata.block_tables.shape[1],
        causal=True,
    )


def describe_pool(cache: Tensor) -> structures.Pool:
    """One layer's cache. The `step` kernel expects the next layer's to follow it in memory."""
    blocks, block_size, _, kv_heads, row = cache.shape
    head_dim = row - SCALE_BYTES if cache.dtype == torch.int8 else row
    return structures.Pool(address(cache), _FORMATS.index(cache.dtype), blocks, block_size, kv_heads, head_dim)
