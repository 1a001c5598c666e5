"""The routing scan on a GPU, as one kernel: products, then the reductions over tokens and over chunks.

A program takes a block of chunks and one query, and keeps its products in registers. The programs of one block
are neighbours in the grid, so that all but the first find its keys in the cache.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from memory_node.search.keys import Keys
from memory_node.search.query import Probe

BLOCKS = {"CHUNKS": 64, "TOKENS": 32, "COLUMNS": 64}


@triton.jit  # type: ignore[untyped-decorator]
def scan(  # type: ignore[no-untyped-def]
    values, scales, errors, owners, rows, layout, reaches, scores,
    chunks, passages, queries, stride,
    WIDTH: tl.constexpr, CHUNKS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    query = tl.program_id(0) % queries
    chunk = (tl.program_id(0) // queries).to(tl.int64) * CHUNKS + tl.arange(0, CHUNKS)
    inside = chunk < chunks
    first, last = tl.load(layout + 4 * query), tl.load(layout + 4 * query + 1)
    largest, total = tl.full((CHUNKS,), float("-inf"), tl.float32), tl.zeros((CHUNKS,), tl.float32)
    start = first
    while start < last:
        token = start + tl.arange(0, TOKENS)
        products = tl.zeros((CHUNKS, TOKENS), tl.float32)
        for offset in range(0, WIDTH, COLUMNS):
            column = offset + tl.arange(0, COLUMNS)
            k = tl.load(values + chunk[:, None] * stride + column[None, :], inside[:, None] & (column < WIDTH), 0)
            q = tl.load(rows + token[None, :] * WIDTH + column[:, None], (column < WIDTH)[:, None] & (token < last), 0)
            # Three passes of the tensor cores give float32's precision.
            products = tl.dot(k.to(tl.float32), q, products, input_precision="tf32x3")
        largest = tl.maximum(largest, tl.max(tl.where(token[None, :] < last, products, float("-inf")), 1))
        total += tl.sum(products, 1)
        start += TOKENS

    score = tl.where(tl.load(layout + 4 * query + 2) != 0, total / (last - first), largest)
    score = score * tl.load(scales + chunk, inside, 0) + tl.load(reaches + query) * tl.load(errors + chunk, inside, 0)
    out = scores + query.to(tl.int64) * passages + tl.load(owners + chunk, inside, 0)
    if tl.load(layout + 4 * query + 3) != 0:
        tl.atomic_add(out, score, inside, sem="relaxed")
    else:
        tl.atomic_max(out, score, inside, sem="relaxed")


def in_triton(keys: Keys, owners: Tensor, passages: int, probes: Sequence[Probe]) -> Tensor:
    rows, (chunks, stride) = torch.cat([probe.rows for probe in probes]), keys.values.shape
    ends = accumulate(len(probe.rows) for probe in probes)
    layout = [(end - len(p.rows), end, p.mean_of_tokens, p.mean_of_chunks) for end, p in zip(ends, probes, strict=True)]
    reaches = rows.new_tensor([probe.reach for probe in probes])
    scores = rows.new_tensor([[0.0 if probe.mean_of_chunks else -torch.inf] for probe in probes]).repeat(1, passages)
    tensors = (*keys, owners, rows, owners.new_tensor(layout), reaches, scores)
    with torch.cuda.device_of(rows):
        programs = triton.cdiv(chunks, BLOCKS["CHUNKS"]) * len(probes)
        scan[(programs,)](*tensors, chunks, passages, len(probes), stride, WIDTH=rows.shape[1], **BLOCKS)
    if means := [i for i, probe in enumerate(probes) if probe.mean_of_chunks]:
        scores[means] /= owners.bincount()
    return scores
