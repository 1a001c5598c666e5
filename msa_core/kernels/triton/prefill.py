"""Paged attention for steps with long runs. A program takes one tile of a run through all the keys that it sees."""

import triton
import triton.language as tl
from torch import Tensor

from msa_core.kernels.triton.runs import Runs, read_run
from msa_core.kernels.triton.tile import (
    attend,
    choose_tiling,
    count_tiles,
    find_tile,
    load_rows,
    locate_rows,
    store_rows,
)


@triton.jit(do_not_specialize=[*Runs._fields, "table_stride", "runs"])
def prefill_kernel(
    q, cache, out,
    query_starts, table_rows, token_starts, token_lengths, memory_lengths, block_tables,
    table_stride, runs, token_stride, head_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    CACHE_ROW: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    run, first_row, kv_head = find_tile(query_starts, runs, KV_HEADS, GROUP, ROWS)
    table, memory_length, token_start, length = read_run(
        run, table_rows, token_starts, token_lengths, memory_lengths, block_tables, table_stride
    )
    token, head, exists, visible = locate_rows(query_starts, run, first_row, kv_head, length, GROUP, ROWS)
    queries = load_rows(q + token * token_stride + head * head_stride, exists, HEAD_DIM, COLUMNS)
    attended, _ = attend(
        queries, visible, 0, tl.max(visible),
        cache + kv_head * CACHE_ROW, 2 * KV_HEADS * CACHE_ROW, KV_HEADS * CACHE_ROW, table, memory_length, token_start,
        BLOCK_SIZE, HEAD_DIM, ROWS, KEYS, COLUMNS,
    )  # fmt: skip
    store_rows(out + (token * KV_HEADS * GROUP + head) * HEAD_DIM, attended, exists, HEAD_DIM, COLUMNS)


def prefill_attention(q: Tensor, cache: Tensor, runs: Runs) -> Tensor:
    _, heads, head_dim = q.shape
    _, block_size, _, kv_heads, cache_row = cache.shape
    group = heads // kv_heads
    run_count = runs.table_rows.shape[0]
    tiling = choose_tiling(q)
    out = q.new_empty(q.shape)
    prefill_kernel[(count_tiles(q, group, run_count, tiling.rows) * kv_heads,)](
        q, cache, out, *runs,
        runs.block_tables.stride(0), run_count, q.stride(0), q.stride(1),
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, BLOCK_SIZE=block_size, CACHE_ROW=cache_row,
        ROWS=tiling.rows, KEYS=tiling.keys, COLUMNS=tiling.columns, num_warps=tiling.warps,
    )  # fmt: skip
    return out
