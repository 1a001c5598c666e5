"""The routing kernels in Triton, each with its launcher. `oracles` says what they compute.

They find a tile's keys by its address in the directory, so one launch reads all tiles. Only the keys' type and
width are compiled in: no count of chunks, passages, queries or tokens makes one compile again.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from memory_node.search.gpu.batch import BLOCK_TOKENS
from memory_node.search.gpu.directory import BLOCK_CHUNKS

# The columns of a row of `Directory.tiles`, and of `QueryBatch.layout`.
_TILE = tl.constexpr(5)
_QUERY = tl.constexpr(7)
_BLOCK_PASSAGES = 256


def bound_chunks(
    values: Sequence[Tensor],
    terms: Sequence[Tensor],
    tiles: Tensor,
    blocks: Tensor,
    layer: int,
    rows: Tensor,
    reaches: Tensor,
    layout: Tensor,
    groups: Tensor,
    bounds: Tensor,
) -> None:
    bound_chunks_kernel[(len(blocks) * len(groups),)](
        values[0], tiles, blocks, rows, reaches, layout, groups, bounds,
        layer, len(groups), bounds.shape[1],
        WIDTH=rows.shape[1], CHUNKS=BLOCK_CHUNKS, TOKENS=BLOCK_TOKENS, COLUMNS=128 // rows.itemsize,
        # Two programs then fit a multiprocessor, and one reads keys while the other begins or ends.
        num_warps=8, num_stages=4, maxnreg=128,
    )  # fmt: skip


@triton.jit(do_not_specialize=["layer", "group_count", "slots"])  # type: ignore[untyped-decorator]
def bound_chunks_kernel(  # type: ignore[no-untyped-def]
    like, tiles, blocks, rows, reaches, layout, groups, bounds,
    layer, group_count, slots,
    WIDTH: tl.constexpr, CHUNKS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes a block of chunks and a group of queries.

    The programs of one block are neighbours in the grid, so that all but the first find its keys in the cache.
    """
    block = blocks + 2 * (tl.program_id(0) // group_count)
    tile = tiles + _TILE * tl.load(block)
    first_chunk = tl.load(block + 1)
    capacity = tl.load(tile + 2)
    values = tl.load(tile).to(tl.pointer_type(like.dtype.element_ty))
    values = tl.multiple_of(values + (layer * capacity + first_chunk) * WIDTH, 16)
    within = tl.arange(0, CHUNKS)
    chunk = first_chunk + within
    inside = chunk < tl.load(tile + 4)
    terms = tl.load(tile + 1).to(tl.pointer_type(tl.float32)) + 2 * layer * capacity + chunk
    scales = tl.load(terms, inside, 0)
    errors = tl.load(terms + capacity, inside, 0)
    out = bounds + tl.load(tile + 3) + chunk

    group = groups + 2 * (tl.program_id(0) % group_count)
    first_query = tl.load(group)
    end_query = tl.load(group + 1)
    start = tl.load(layout + _QUERY * first_query)
    end_row = tl.load(layout + _QUERY * (end_query - 1) + 1)
    scores = tl.zeros((CHUNKS,), tl.float32)
    while start < end_row:
        token = tl.arange(0, TOKENS)
        own_rows = rows + start * WIDTH
        present = token < (end_row - start).to(tl.int32)
        products = tl.zeros((CHUNKS, TOKENS), tl.float32)
        for offset in range(0, WIDTH, COLUMNS):
            column = offset + tl.arange(0, COLUMNS)
            real = column < WIDTH
            k = tl.load(values + within[:, None] * WIDTH + column[None, :], inside[:, None] & real[None, :], 0)
            q = tl.load(own_rows + token[None, :] * WIDTH + column[:, None], real[:, None] & present[None, :], 0)
            products = tl.dot(k.to(q.dtype), q, products, input_precision="tf32")

        query = first_query
        while query < end_query:
            first = tl.load(layout + _QUERY * query)
            end = tl.load(layout + _QUERY * query + 1)
            own = ((token >= (first - start).to(tl.int32)) & (token < (end - start).to(tl.int32)))[None, :]
            # A query of several blocks is alone in its group, so `scores` still holds its earlier blocks'.
            if tl.load(layout + _QUERY * query + 2) != 0:
                share = tl.sum(tl.where(own, products, 0.0), 1) / (end - first).to(tl.float32)
                scores = tl.where(first < start, scores + share, share)
            else:
                highest = tl.max(tl.where(own, products, float("-inf")), 1)
                scores = tl.where(first < start, tl.maximum(scores, highest), highest)
            if end <= start + TOKENS:
                tl.store(
                    out + query.to(tl.int64) * slots, tl.load(reaches + query) * (scores * scales + errors), inside
                )
            query += 1
        start += TOKENS


def bound_passages(chunk_bounds: Tensor, passages: Tensor, layout: Tensor, filters: Tensor) -> Tensor:
    queries, slots = chunk_bounds.shape
    count = passages.shape[1]
    bounds = chunk_bounds.new_empty(queries, count)
    bound_passages_kernel[(triton.cdiv(count, _BLOCK_PASSAGES), queries)](
        chunk_bounds, passages, layout, filters, bounds, slots, count, PASSAGES=_BLOCK_PASSAGES, CHUNKS=4
    )
    return bounds


@triton.jit(do_not_specialize=["slots", "count"])  # type: ignore[untyped-decorator]
def bound_passages_kernel(  # type: ignore[no-untyped-def]
    chunk_bounds, passages, layout, filters, bounds, slots, count, PASSAGES: tl.constexpr, CHUNKS: tl.constexpr
):
    """A program takes a block of passages and one query."""
    query = tl.program_id(1).to(tl.int64)
    settings = layout + _QUERY * query
    passage = tl.program_id(0) * PASSAGES + tl.arange(0, PASSAGES)
    inside = passage < count
    number = tl.load(passages + passage, inside, 0)
    added = tl.load(passages + count + passage, inside, 0)
    removed = tl.load(passages + 2 * count + passage, inside, 0)
    first_slot = tl.load(passages + 3 * count + passage, inside, 0)
    size = tl.load(passages + 4 * count + passage, inside, 1).to(tl.int32)

    version = tl.load(settings + 4)
    word_count = tl.load(settings + 6)
    bits = tl.load(filters + tl.load(settings + 5) + (number >> 5), (number >> 5) < word_count, 0)
    bits = tl.where(word_count < 0, -1, bits)
    allowed = ((bits >> (number & 31).to(tl.int32)) & 1) == 1
    visible = inside & allowed & (added <= version) & (version < removed)

    own = chunk_bounds + query * slots + first_slot
    highest = tl.full((PASSAGES,), float("-inf"), tl.float32)
    total = tl.zeros((PASSAGES,), tl.float32)
    longest = tl.max(tl.where(visible, size, 0))
    start = 0
    while start < longest:
        chunk = start + tl.arange(0, CHUNKS)
        real = visible[:, None] & (chunk[None, :] < size[:, None])
        found = tl.load(own[:, None] + chunk[None, :], real, 0)
        highest = tl.maximum(highest, tl.max(tl.where(real, found, float("-inf")), 1))
        total += tl.sum(found, 1)
        start += CHUNKS
    reduced = tl.where(tl.load(settings + 3) != 0, total / size.to(tl.float32), highest)
    tl.store(bounds + query * count + passage, tl.where(visible, reduced, float("-inf")), inside)


def rescore(
    values: Sequence[Tensor],
    tiles: Tensor,
    passages: Tensor,
    passage_tiles: Tensor,
    layer: int,
    rows: Tensor,
    layout: Tensor,
    chosen: Tensor,
) -> Tensor:
    queries, depth = chosen.shape
    scores = rows.new_empty(queries, depth)
    rescore_kernel[(depth, queries)](
        values[0], tiles, passages, passage_tiles, rows, layout, chosen, scores,
        layer, passages.shape[1],
        WIDTH=rows.shape[1], TOKENS=32, COLUMNS=128,
        num_warps=8,
    )  # fmt: skip
    return scores


@triton.jit(do_not_specialize=["layer", "count"])  # type: ignore[untyped-decorator]
def rescore_kernel(  # type: ignore[no-untyped-def]
    like, tiles, passages, passage_tiles, rows, layout, chosen, scores,
    layer, count,
    WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes one query and one of its candidates."""
    settings = layout + _QUERY * tl.program_id(1)
    first = tl.load(settings)
    end = tl.load(settings + 1)
    place = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    passage = tl.load(chosen + place)
    tile = tiles + _TILE * tl.load(passage_tiles + passage)
    first_chunk = tl.load(passages + 3 * count + passage) - tl.load(tile + 3)
    size = tl.load(passages + 4 * count + passage)
    values = tl.load(tile).to(tl.pointer_type(like.dtype.element_ty))
    values += (layer * tl.load(tile + 2) + first_chunk) * WIDTH

    best_chunk = tl.full((), float("-inf"), tl.float64)
    chunks_total = tl.zeros((), tl.float64)
    chunk = 0
    while chunk < size:
        best_token = tl.full((), float("-inf"), tl.float64)
        tokens_total = tl.zeros((), tl.float64)
        start = first
        while start < end:
            row = start + tl.arange(0, TOKENS)
            sums = tl.zeros((TOKENS, COLUMNS), tl.float64)
            for offset in range(0, WIDTH, COLUMNS):
                column = offset + tl.arange(0, COLUMNS)
                real = column < WIDTH
                k = tl.load(values + chunk * WIDTH + column, real, 0).to(tl.float32)
                q = tl.load(rows + row[:, None] * WIDTH + column[None, :], (row < end)[:, None] & real[None, :], 0)
                sums += q.to(tl.float64) * k.to(tl.float64)[None, :]
            products = tl.sum(sums, 1)
            best_token = tl.maximum(best_token, tl.max(tl.where(row < end, products, float("-inf"))))
            tokens_total += tl.sum(products)
            start += TOKENS
        score = tl.where(tl.load(settings + 2) != 0, tokens_total / (end - first).to(tl.float64), best_token)
        best_chunk = tl.maximum(best_chunk, score)
        chunks_total += score
        chunk += 1
    score = tl.where(tl.load(settings + 3) != 0, chunks_total / size.to(tl.float64), best_chunk)
    tl.store(scores + place, score.to(tl.float32))
