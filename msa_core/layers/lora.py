"""A product whose rows may each have a LoRA adapter of their own."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor

from msa_core.distributed.partition import Cut
from msa_core.layers.adapter import Adapter
from msa_core.layers.weights import Weights

# A batch's rows by their adapter's digest. Those of the base model are left out.
Mixture: TypeAlias = Mapping[str, Tensor] | None


def mixture_of(runs: Iterable[tuple[str, int]], device: torch.device) -> Mixture:
    """From each sequence's adapter and its number of rows."""
    rows, start = defaultdict[str, list[int]](list), 0
    for adapter, count in runs:
        if adapter:
            rows[adapter] += range(start, start + count)
        start += count
    return {adapter: torch.tensor(own, device=device) for adapter, own in rows.items()}


class Product:
    def __init__(self, weights: Weights, cuts: Mapping[str, Cut], adapters: Iterable[Adapter]) -> None:
        self.base = weights.linear(cuts)
        # By digest: where in the outputs a projection begins, and its two factors.
        self._factors: dict[str, list[tuple[int, Tensor, Tensor]]] = {}
        for adapter in adapters:
            self._factors[adapter.digest], start = [], 0
            for name, cut in cuts.items():
                if pair := adapter.factors.get(name):
                    a, b = pair[0][:, cut.columns], pair[1][cut.rows]
                    self._factors[adapter.digest].append((start, a.T.to(weights.device), b.T.to(weights.device)))
                start += len(range(cut.outputs)[cut.rows])

    def __call__(self, x: Tensor, mixture: Mixture) -> Tensor:
        out = self.base(x)
        for adapter, rows in mixture.items() if mixture else ():
            for start, a, b in self._factors[adapter]:
                out.narrow(1, start, b.shape[1]).index_add_(0, rows, (x[rows].float() @ a @ b).to(out.dtype))
        return out
