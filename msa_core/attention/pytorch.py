"""Attention in plain PyTorch, for any device."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from msa_core.kv.quantization import dequantize

# Queries per call when a mask is needed, which bounds the mask's size.
_QUERY_STRIP = 512
# Sequences decode together while padding stays below their own length plus this.
_FREE_PADDING = 256


class TorchAttention:
    def __init__(self, block_size: int | None = None) -> None:
        self.block_size = block_size or 16

    def packed(self, q: Tensor, kv: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int]) -> Tensor:
        pairs = zip(q.split(list(query_lengths)), kv.split(list(key_lengths)), strict=True)
        parts = [_causal(queries, slots) for queries, slots in pairs]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def paged(
        self, q: Tensor, pool: Tensor, tables: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int]
    ) -> Tensor:
        groups = list(_similar_lengths(query_lengths, key_lengths))
        if len(groups) == 1 and len(groups[0]) == len(q):
            return _decode(q, pool, tables, key_lengths)

        out = q.new_empty(q.shape)
        starts = [0, *accumulate(query_lengths)]
        for group in groups:
            rows = [starts[i] for i in group]
            out[rows] = _decode(q[rows], pool, tables[group], [key_lengths[i] for i in group])
        attend_long_runs(q, pool, tables, query_lengths, key_lengths, 1, out)
        return out


def attend_long_runs(
    q: Tensor,
    pool: Tensor,
    tables: Tensor,
    query_lengths: Sequence[int],
    key_lengths: Sequence[int],
    short: int,
    out: Tensor,
) -> None:
    """Fills in `out` for the sequences with more than `short` queries, from a copy of their slots."""
    for table, end, queries, keys in zip(tables, accumulate(query_lengths), query_lengths, key_lengths, strict=True):
        if queries > short:
            slots = pool.index_select(0, table[: -(-keys // pool.shape[1])]).flatten(0, 1)[:keys]
            out[end - queries : end] = _causal(q[end - queries : end], dequantize(slots, q.dtype))


def _causal(q: Tensor, kv: Tensor) -> Tensor:
    """One sequence whose queries are its last slots."""
    q = q.transpose(0, 1)[None]
    k, v = kv.permute(1, 2, 0, 3)[:, None]
    queries, earlier = q.shape[2], len(kv) - q.shape[2]
    if not earlier:
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)
    # `is_causal` would align the mask top-left.
    strips = []
    for start in range(0, queries, _QUERY_STRIP):
        strip = q[:, :, start : start + _QUERY_STRIP]
        keys = earlier + start + strip.shape[2]
        mask = q.new_full((strip.shape[2], keys), -torch.inf).triu_(earlier + start + 1)
        strips.append(scaled_dot_product_attention(strip, k[:, :, :keys], v[:, :, :keys], mask, enable_gqa=True))
    return torch.cat(strips, 2)[0].transpose(0, 1)


def _decode(q: Tensor, pool: Tensor, tables: Tensor, lengths: Sequence[int]) -> Tensor:
    """One query per sequence, all in one call."""
    columns, within, mask = _layout(tuple(lengths), pool.shape[1], q.device, q.dtype)
    slots = within.add(tables.gather(1, columns), alpha=pool.shape[1])
    kv = pool.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape)
    k, v = dequantize(kv, q.dtype).permute(2, 0, 3, 1, 4)
    # The query heads that share a KV head stand in as its query positions.
    grouped = q.unflatten(1, (k.shape[1], -1))
    return scaled_dot_product_attention(grouped, k, v, mask).flatten(1, 2)


@lru_cache(maxsize=4)
def _layout(
    lengths: tuple[int, ...], block_size: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For each of [sequences, longest]: its block's place in the table, its place in the block, and its mask.

    Most layers of a step share it. Padding repeats the last slot: an unused one may hold NaN, which no mask hides.
    """
    places, ends = torch.arange(max(lengths), device=device), torch.tensor(lengths, device=device)[:, None]
    used, mask = places.minimum(ends - 1), None
    if min(lengths) < max(lengths):
        mask = torch.where(places < ends, 0, -torch.inf).to(dtype)[:, None, None]
    return used // block_size, used % block_size, mask


def _similar_lengths(query_lengths: Sequence[int], key_lengths: Sequence[int]) -> Iterator[list[int]]:
    """The sequences with one query, grouped so that a long one doesn't pad many short ones."""
    group: list[int] = []
    for i in sorted((i for i, n in enumerate(query_lengths) if n == 1), key=key_lengths.__getitem__):
        if group and key_lengths[i] > 2 * key_lengths[group[0]] + _FREE_PADDING:
            yield group
            group = []
        group.append(i)
    if group:
        yield group
