"""Turns a batch of logits into tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from msa_core.sampling import Sampling


def sample(logits: Tensor, settings: Sequence[Sampling], positions: Sequence[int]) -> list[int]:
    """One token per row of `logits` [rows, vocabulary]; `positions` are where they will stand."""
    tokens = logits.argmax(-1)
    rows = [row for row, sampling in enumerate(settings) if sampling.temperature > 0]
    if rows:
        tokens[rows] = _draw(logits[rows], [settings[r] for r in rows], [positions[r] for r in rows])
    return tokens.tolist()


def _draw(logits: Tensor, settings: list[Sampling], positions: list[int]) -> Tensor:
    vocabulary = logits.shape[1]
    columns = [
        (max(s.temperature, 1e-6), s.top_k or vocabulary, s.top_p, s.draw(position))
        for s, position in zip(settings, positions, strict=True)
    ]
    temperature, top_k, top_p, uniform = torch.tensor(columns, device=logits.device).T[:, :, None]

    ranked, order = logits.sort(dim=-1, descending=True, stable=True)
    beyond_k = torch.arange(vocabulary, device=logits.device) >= top_k
    probabilities = (ranked / temperature).masked_fill(beyond_k, -torch.inf).softmax(-1)
    beyond_p = probabilities.cumsum(-1) - probabilities >= top_p

    # The draw walks the tokens in vocabulary order: in ranked order, rounding that swaps two
    # near-equal tokens would change the result, and rounding depends on the batch.
    kept = torch.zeros_like(logits).scatter_(1, order, probabilities.masked_fill(beyond_p, 0))
    cumulative = kept.cumsum(-1)
    target = (uniform * cumulative[:, -1:]).clamp(min=torch.finfo(kept.dtype).tiny)
    return torch.searchsorted(cumulative, target).squeeze(1).clamp(max=vocabulary - 1)
