"""What each routing kernel computes, in PyTorch. `Directory` and `QueryBatch` describe the arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor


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
    """Writes into `bounds` [queries, slots] a bound on each chunk's score, for the queries that `groups` cover."""
    queries = layout[: int(groups[-1, 1]), :3].tolist()
    for own_values, own_terms, (*_, first_slot, chunks) in zip(values, terms, tiles.tolist(), strict=True):
        products = own_values[layer, :chunks].float() @ rows.float().T
        scales, errors = own_terms[layer, :, :chunks]
        for query, (first, end, mean_of_tokens) in enumerate(queries):
            scores = _reduce(products[:, first:end], mean_of_tokens)
            bounds[query, first_slot : first_slot + chunks] = reaches[query] * (scores * scales + errors)


def bound_passages(chunk_bounds: Tensor, passages: Tensor, layout: Tensor, filters: Tensor) -> Tensor:
    """[queries, passages], with -inf for those that a query can't see.

    It also runs on a GPU that lacks Triton, so it reads no value back.
    """
    numbers, added, removed, _, sizes = passages
    owners = torch.repeat_interleave(sizes, output_size=chunk_bounds.shape[1])
    words = numbers >> 5
    bounds = chunk_bounds.new_empty(len(layout), len(numbers))
    for own, (*_, mean_of_chunks, version, first_word, word_count), out in zip(
        chunk_bounds, layout, bounds, strict=True
    ):
        highest = torch.full_like(out, -torch.inf).scatter_reduce_(0, owners, own, "amax")
        mean = torch.zeros_like(out).index_add_(0, owners, own) / sizes
        bits = filters[torch.where(words < word_count, first_word + words, 0)]
        allowed = (word_count < 0) | (bits >> (numbers & 31) & 1 == 1)
        visible = allowed & (added <= version) & (version < removed)
        out.copy_(torch.where(mean_of_chunks != 0, mean, highest).masked_fill_(~visible, -torch.inf))
    return bounds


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
    """The scores of the passages `chosen` [queries, depth], computed in float64 so that equal ones tie anywhere."""
    first_slots = tiles[:, 3].tolist()
    scores = rows.new_empty(chosen.shape)
    for own, (first, end, mean_of_tokens, mean_of_chunks), out in zip(
        chosen, layout[: len(chosen), :4].tolist(), scores, strict=True
    ):
        starts, sizes = passages[3:, own].tolist()
        keys = [
            values[tile][layer].narrow(0, start - first_slots[tile], size)
            for tile, start, size in zip(passage_tiles[own].tolist(), starts, sizes, strict=True)
        ]
        by_chunk = _reduce(torch.cat(keys).double() @ rows[first:end].double().T, mean_of_tokens)
        out.copy_(torch.stack([_reduce(part, mean_of_chunks) for part in by_chunk.split(sizes)]))
    return scores


def _reduce(scores: Tensor, mean: bool) -> Tensor:
    return scores.mean(-1) if mean else scores.amax(-1)
