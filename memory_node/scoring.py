"""The scoring kernel: a folded query against routing keys, in strips of bounded size."""

from torch import Tensor

from msa_core.routing import Reductions

# The most elements in any temporary. On a CPU a strip should stay in cache; a GPU wants few calls.
_CPU_ELEMENTS = 1 << 19
_ACCELERATOR_ELEMENTS = 1 << 26


def score_chunks(keys: Tensor, query: Tensor, reductions: Reductions) -> Tensor:
    """Scores [chunks] of `keys` [chunks, heads, head size], reduced over heads and tokens.

    `query` is float32 [tokens, group, heads, head size], already scaled. With head `mean` its
    sender has summed each group and divided by the number of query heads, so the mean over heads
    is part of one product of width heads x head size.
    """
    tokens, group, heads, head_dim = query.shape
    folded = reductions.head == "mean"
    per_chunk = max(tokens if folded else tokens * group * heads, heads * head_dim)
    strip = max(1, (_CPU_ELEMENTS if keys.is_cpu else _ACCELERATOR_ELEMENTS) // per_chunk)
    columns = query.sum(1).flatten(1).T if folded else query.permute(2, 3, 0, 1).flatten(2)

    scores = query.new_empty(len(keys))
    for start in range(0, len(keys), strip):
        rows = keys[start : start + strip].float()
        if folded:
            by_token = rows.flatten(1) @ columns
        else:
            by_token = (rows.transpose(0, 1) @ columns).amax(0).view(-1, tokens, group).amax(2)
        # With `last`, only the last token was sent.
        scores[start : start + strip] = by_token.mean(1) if reductions.query == "mean" else by_token.amax(1)
    return scores


def score_passages(chunk_scores: Tensor, owners: Tensor, passages: int, reductions: Reductions) -> Tensor:
    """Scores [passages], where `owners` gives each chunk's passage."""
    method = "amax" if reductions.chunk == "max" else "mean"
    return chunk_scores.new_zeros(passages).scatter_reduce_(0, owners, chunk_scores, method, include_self=False)
