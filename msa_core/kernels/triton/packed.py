"""Causal attention within whole sequences that lie end to end, with no cache."""

import triton
import triton.language as tl
from torch import Tensor

from msa_core.kernels.triton.tile import (
    attend,
    choose_tiling,
    count_tiles,
    find_tile,
    load_rows,
    locate_rows,
    store_rows,
)


@triton.jit(do_not_specialize=["starts", "sequences"])
def packed_kernel(
    q, kv, out, starts, sequences,
    q_token_stride, q_head_stride, kv_token_stride, value_stride, kv_head_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sequence, first_row, kv_head = find_tile(starts, sequences, KV_HEADS, GROUP, ROWS)
    start = tl.load(starts + sequence)
    length = tl.load(starts + sequence + 1) - start
    token, head, exists, visible = locate_rows(starts, sequence, first_row, kv_head, length, GROUP, ROWS)
    queries = load_rows(q + token * q_token_stride + head * q_head_stride, exists, HEAD_DIM, COLUMNS)
    keys = kv + start.to(tl.int64) * kv_token_stride + kv_head * kv_head_stride
    attended, _ = attend(
        queries, visible, 0, tl.max(visible),
        keys, kv_token_stride, value_stride, None, 0, 0,
        1, HEAD_DIM, ROWS, KEYS, COLUMNS,
    )  # fmt: skip
    store_rows(out + (token * KV_HEADS * GROUP + head) * HEAD_DIM, attended, exists, HEAD_DIM, COLUMNS)


def packed_attention(q: Tensor, kv: Tensor, starts: Tensor) -> Tensor:
    _, _, kv_heads, head_dim = kv.shape
    group = q.shape[1] // kv_heads
    sequences = starts.shape[0] - 1
    tiling = choose_tiling(q)
    out = q.new_empty(q.shape)
    packed_kernel[(count_tiles(q, group, sequences, tiling.rows) * kv_heads,)](
        q, kv, out, starts, sequences,
        *q.stride()[:2], *kv.stride()[:3],
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim,
        ROWS=tiling.rows, KEYS=tiling.keys, COLUMNS=tiling.columns, num_warps=tiling.warps,
    )  # fmt: skip
    return out
