"""Paged attention for steps whose runs have a few queries each.

One stream has only as many tiles as KV heads, so each run's context is split among several programs, and a second
kernel merges their results. The grid follows from the batch's size alone. Each program works out its share of the
keys from lengths on the device, so a CUDA graph replays correctly as the contexts grow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_core.kernels.triton.runs import Runs, read_run
from msa_core.kernels.triton.tile import attend, choose_tiling, load_rows, locate_rows, store_rows

# The fewest that the tensor cores take.
_ROWS = 16
# About eight for each of an H100's 132 multiprocessors, so that the last to finish leave few of them idle.
_WANTED_PROGRAMS = 1024
# Even a large batch is split, since one context in it may be far longer than the rest.
_MIN_SPLITS = 2
_MAX_SPLITS = 32


@triton.jit(do_not_specialize=[*Runs._fields, "table_stride", "tiles_per_run"])
def decode_kernel(
    q, cache, partials, log_sums,
    query_starts, table_rows, token_starts, token_lengths, memory_lengths, block_tables,
    table_stride, tiles_per_run, token_stride, head_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    CACHE_ROW: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs read neighbouring heads of the same slots.
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tl.program_id(0) // KV_HEADS
    run = tile // tiles_per_run
    first_row = tile % tiles_per_run * ROWS
    split = tl.program_id(1)
    splits = tl.num_programs(1)

    table, memory_length, token_start, length = read_run(
        run, table_rows, token_starts, token_lengths, memory_lengths, block_tables, table_stride
    )
    token, head, exists, visible = locate_rows(query_starts, run, first_row, kv_head, length, GROUP, ROWS)
    queries = load_rows(q + token * token_stride + head * head_stride, exists, HEAD_DIM, COLUMNS)
    share = tl.cdiv(length, splits * KEYS) * KEYS
    first_key = split * share
    attended, log_sum = attend(
        queries, visible, first_key, tl.minimum(first_key + share, tl.max(visible)),
        cache + kv_head * CACHE_ROW, 2 * KV_HEADS * CACHE_ROW, KV_HEADS * CACHE_ROW, table, memory_length, token_start,
        BLOCK_SIZE, HEAD_DIM, ROWS, KEYS, COLUMNS,
    )  # fmt: skip
    part = (token * KV_HEADS * GROUP + head) * splits + split
    store_rows(partials + part * HEAD_DIM, attended, exists, HEAD_DIM, COLUMNS)
    tl.store(log_sums + part, log_sum, exists)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    partials, log_sums, out, splits, HEAD_DIM: tl.constexpr, MAX_SPLITS: tl.constexpr, COLUMNS: tl.constexpr
):
    """One head of one token: the mean of its splits' results, each weighed by its share of the softmax."""
    row = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, MAX_SPLITS)
    part = row * splits + split
    log_sum = tl.load(log_sums + part, split < splits, float("-inf"))
    values = load_rows(partials + part * HEAD_DIM, split < splits, HEAD_DIM, COLUMNS)
    weights = tl.exp2(log_sum - tl.max(log_sum))
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    column = tl.arange(0, COLUMNS)
    tl.store(out + row * HEAD_DIM + column, merged, column < HEAD_DIM)


def decode_attention(q: Tensor, cache: Tensor, runs: Runs, max_query_length: int) -> Tensor:
    tokens, heads, head_dim = q.shape
    _, block_size, _, kv_heads, cache_row = cache.shape
    group = heads // kv_heads
    tiling = choose_tiling(q)
    tiles_per_run = triton.cdiv(max_query_length * group, _ROWS)
    programs = runs.table_rows.shape[0] * tiles_per_run * kv_heads
    splits = min(max(triton.cdiv(_WANTED_PROGRAMS, programs), _MIN_SPLITS), _MAX_SPLITS)

    partials = q.new_empty((tokens, heads, splits, head_dim), dtype=torch.float32)
    log_sums = q.new_empty((tokens, heads, splits), dtype=torch.float32)
    decode_kernel[programs, splits](
        q, cache, partials, log_sums, *runs,
        runs.block_tables.stride(0), tiles_per_run, q.stride(0), q.stride(1),
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, BLOCK_SIZE=block_size, CACHE_ROW=cache_row,
        ROWS=_ROWS, KEYS=tiling.keys, COLUMNS=tiling.columns,
    )  # fmt: skip
    out = q.new_empty(q.shape)
    merge_kernel[(tokens * heads,)](
        partials, log_sums, out, splits, HEAD_DIM=head_dim, MAX_SPLITS=_MAX_SPLITS, COLUMNS=tiling.columns
    )
    return out
