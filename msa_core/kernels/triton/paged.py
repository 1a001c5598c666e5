"""Attention over the paged cache: picks the kernel that suits the step."""

from torch import Tensor

from msa_core.kernels.triton.decode import decode_attention
from msa_core.kernels.triton.prefill import prefill_attention
from msa_core.kernels.triton.runs import Runs

# Runs this short, such as a token and its drafts, have too few tiles to fill a GPU unless their context is split.
MAX_DECODE_QUERIES = 8


def paged_attention(
    q: Tensor,
    cache: Tensor,
    query_starts: Tensor,
    table_rows: Tensor,
    token_starts: Tensor,
    token_lengths: Tensor,
    memory_lengths: Tensor,
    block_tables: Tensor,
    max_query_length: int,
) -> Tensor:
    runs = Runs(query_starts, table_rows, token_starts, token_lengths, memory_lengths, block_tables)
    if max_query_length <= MAX_DECODE_QUERIES:
        return decode_attention(q, cache, runs, max_query_length)
    return prefill_attention(q, cache, runs)
