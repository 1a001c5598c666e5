"""Picks a token from each row of logits, on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from msa_core.sampling.decoding import Row
from msa_core.transport.staging import Uploads


class DrawBatch:
    def __init__(self, rows: Sequence[Row], vocabulary: int, uploads: Uploads) -> None:
        drawn = [index for index, row in enumerate(rows) if row.decoding.sampling.temperature > 0]
        self._greedy = not drawn
        if self._greedy:
            return
        settings = [rows[index].decoding.sampling for index in drawn]
        truncated = [place for place, s in enumerate(settings) if s.top_k or s.top_p < 1]  # Only these need a sort.
        self._rows = uploads.integers(drawn)
        self._temperatures = uploads.floats([[max(s.temperature, 1e-6)] for s in settings])
        self._uniforms = uploads.floats([[s.draw(rows[i].position)] for i, s in zip(drawn, settings, strict=True)])
        self._min_ps = uploads.floats([[s.min_p] for s in settings]) if any(s.min_p for s in settings) else None
        self._truncated = uploads.integers(truncated)
        self._top_ks = uploads.integers([[min(settings[place].top_k or vocabulary, vocabulary)] for place in truncated])
        self._top_ps = uploads.floats([[settings[place].top_p] for place in truncated])

    def apply(self, logits: Tensor) -> Tensor:
        """int64 [rows]."""
        # numpy's is vectorised, and ten times as fast.
        tokens = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
        if self._greedy:
            return tokens
        rows = self._rows.tensor.long()
        return tokens.index_copy_(0, rows, self._draw(logits.index_select(0, rows)))

    def _draw(self, logits: Tensor) -> Tensor:
        scaled = logits / self._temperatures.tensor
        if len(self._truncated.array):
            rows = self._truncated.tensor.long()
            scaled.index_copy_(
                0, rows, _truncate(scaled.index_select(0, rows), self._top_ks.tensor, self._top_ps.tensor)
            )
        if self._min_ps:
            scaled.masked_fill_(scaled - scaled.amax(-1, keepdim=True) < self._min_ps.tensor.log(), -torch.inf)

        # The draw walks the tokens in vocabulary order: in ranked order, rounding that swaps two
        # near-equal tokens would change the result, and rounding depends on the batch.
        cumulative = scaled.softmax(-1).cumsum(-1)
        target = (self._uniforms.tensor * cumulative[:, -1:]).clamp(min=torch.finfo(cumulative.dtype).tiny)
        return torch.searchsorted(cumulative, target).squeeze(1).clamp(max=logits.shape[1] - 1)


def _truncate(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ranked, order = logits.sort(dim=-1, descending=True, stable=True)
    ranked.masked_fill_(torch.arange(logits.shape[1], device=logits.device) >= top_k, -torch.inf)
    probabilities = ranked.softmax(-1)
    return logits.scatter(1, order, ranked.masked_fill_(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf))
