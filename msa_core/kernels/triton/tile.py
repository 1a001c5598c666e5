"""What the attention kernels share: one tile of queries, attending over a range of keys with a running softmax.

A program serves one KV head. A run's rows are its (query, head of the group) pairs, query by query, and a tile is
consecutive rows. So the heads of a group share each read of K and V, and no group size needs padding.

Keys are counted along a run's context: its memory slots, then its token slots.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = tl.constexpr(1.4426950408889634)
# Lower than any score, but finite, so that a row which sees no key subtracts no infinity from another.
_LOWEST = tl.constexpr(-1e30)


class Tiling(NamedTuple):
    rows: int
    keys: int  # in one turn of the loop
    columns: int  # the head size, padded to what `tl.dot` takes
    warps: int


def choose_tiling(q: Tensor) -> Tiling:
    """FlashAttention-2's usual tiles, made smaller for wide rows so that they fit in 99 KB of shared memory."""
    columns = max(16, triton.next_power_of_2(q.shape[-1]))
    if q.element_size() == 4:
        return Tiling(32, 32 if columns <= 128 else 16, columns, warps=4)
    return Tiling(128, 64, columns, warps=8) if columns <= 128 else Tiling(32, 32, columns, warps=4)


def count_tiles(q: Tensor, group: int, runs: int, rows: int) -> int:
    """How many tiles `find_tile` numbers. At most one of each run's is empty."""
    return q.shape[0] * group // rows + runs


@triton.jit
def find_tile(query_starts, runs, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """This program's run, the first of its rows within that run, and its KV head.

    Run i's tiles are numbered from `query_starts[i] * GROUP // ROWS + i`, which leaves room for all of them.
    The last tiles see the most keys, so they go to the programs that start first.
    """
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    run = tl.zeros((), tl.int32)
    beyond = runs
    while beyond - run > 1:
        middle = (run + beyond) // 2
        reached = tl.load(query_starts + middle) * GROUP // ROWS + middle <= tile
        run = tl.where(reached, middle, run)
        beyond = tl.where(reached, beyond, middle)
    first_tile = tl.load(query_starts + run) * GROUP // ROWS + run
    return run, (tile - first_tile) * ROWS, tl.program_id(0) % KV_HEADS


@triton.jit
def locate_rows(query_starts, run, first_row, kv_head, length, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Each row's token in the batch, its head, whether it exists, and how many of the run's `length` keys it sees."""
    query_start = tl.load(query_starts + run)
    queries = tl.load(query_starts + run + 1) - query_start
    row = first_row + tl.arange(0, ROWS)
    query = row // GROUP
    exists = query < queries
    visible = tl.where(exists, length - (queries - 1 - query), 0)
    return (query_start + query).to(tl.int64), kv_head * GROUP + row % GROUP, exists, visible


@triton.jit
def load_rows(rows, exists, HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(rows[:, None] + column, exists[:, None] & (column < HEAD_DIM), 0)


@triton.jit
def store_rows(rows, values, exists, HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.arange(0, COLUMNS)[None, :]
    tl.store(rows[:, None] + column, values, exists[:, None] & (column < HEAD_DIM))


@triton.jit
def attend(
    q, visible, first_key, end_key,
    keys, slot_stride, value_stride, table, memory_length, token_start,
    BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The rows' attention over keys `first_key` to `end_key`, and its log-sum-exp in base 2.

    `keys` points to this head's K in slot 0, and V lies `value_stride` further on. Without a `table`, key i is in
    slot i. A row that sees no key gives zeros.
    """
    largest = tl.full((ROWS,), _LOWEST, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first_key, end_key, KEYS):
        key = start + tl.arange(0, KEYS)
        present = key < end_key
        slot = key.to(tl.int64)
        if table is not None:
            place = tl.where(key < memory_length, key, key - memory_length + token_start)
            block = tl.load(table + place // BLOCK_SIZE, present, 0)
            slot = block.to(tl.int64) * BLOCK_SIZE + place % BLOCK_SIZE
        k_rows = keys + slot * slot_stride
        v_rows = k_rows + value_stride

        k = load_rows(k_rows, present, HEAD_DIM, COLUMNS).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (_LOG2_E * HEAD_DIM**-0.5)
        scores = _apply_scales(scores, k_rows, present, HEAD_DIM)
        scores = tl.where(present[None, :] & (key[None, :] < visible[:, None]), scores, float("-inf"))

        new_largest = tl.maximum(largest, tl.max(scores, 1))
        fade = tl.exp2(largest - new_largest)
        weights = tl.exp2(scores - new_largest[:, None])
        largest = new_largest
        total = total * fade + tl.sum(weights, 1)

        v = load_rows(v_rows, present, HEAD_DIM, COLUMNS).to(q.dtype)
        weights = _apply_scales(weights, v_rows, present, HEAD_DIM)
        weighted = tl.dot(weights.to(q.dtype), v, weighted * fade[:, None], input_precision="ieee")
    total = tl.where(total > 0, total, 1.0)
    return weighted / total[:, None], largest + tl.log2(total)


@triton.jit
def _apply_scales(by_key, rows, present, HEAD_DIM: tl.constexpr):
    """Int8 codes enter the products as they are. Each key's scale, which ends its row, multiplies its column here."""
    if rows.dtype.element_ty == tl.int8:
        scales = tl.load((rows + HEAD_DIM).to(tl.pointer_type(tl.float32)), present, 0)
        by_key = by_key * scales[None, :]
    return by_key
