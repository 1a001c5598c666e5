"""Turns a batch of logits into tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from msa_core.sampling.params import Sampling


def sample(logits: Tensor, settings: Sequence[Sampling], positions: Sequence[int]) -> list[int]:
    """One token per row of `logits` [rows, vocabulary]; `positions` are where they will stand."""
    # numpy's is vectorised, and ten times as fast.
    tokens = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    rows = [row for row, sampling in enumerate(settings) if sampling.temperature > 0]
    if rows:
        tokens[rows] = _draw(logits[rows], [settings[r] for r in rows], [positions[r] for r in rows])
    return tokens.tolist()


def _draw(logits: Tensor, settings: list[Sampling], positions: list[int]) -> Tensor:
    vocabulary = logits.shape[1]
    columns = [
        (max(s.temperature, 1e-6), s.top_k or vocabulary, s.top_p, s.min_p, s.draw(position))
        for s, position in zip(settings, positions, strict=True)
    ]
    temperature, top_k, top_p, min_p, uniform = torch.tensor(columns, device=logits.device).T[:, :, None]
    scaled = logits / temperature
    if rows := [row for row, s in enumerate(settings) if s.top_k or s.top_p < 1]:  # Only these need the costly sort.
        scaled[rows] = _truncate(scaled[rows], top_k[rows], top_p[rows])
    if any(s.min_p for s in settings):
        scaled.masked_fill_(scaled - scaled.amax(-1, keepdim=True) < min_p.log(), -torch.inf)

    # The draw walks the tokens in vocabulary order: in ranked order, rounding that swaps two
    # near-equal tokens would change the result, and rounding depends on the batch.
    cumulative = scaled.softmax(-1).cumsum(-1)
    target = (uniform * cumulative[:, -1:]).clamp(min=torch.finfo(cumulative.dtype).tiny)
    return torch.searchsorted(cumulative, target).squeeze(1).clamp(max=vocabulary - 1)


def _truncate(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ranked, order = logits.sort(dim=-1, descending=True, stable=True)
    ranked.masked_fill_(torch.arange(logits.shape[1], device=logits.device) >= top_k, -torch.inf)
    probabilities = ranked.softmax(-1)
    return logits.scatter(1, order, ranked.masked_fill_(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf))
