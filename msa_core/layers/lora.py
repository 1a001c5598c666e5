"""A linear layer whose rows may each have a LoRA adapter of their own.

All adapters' factors stand side by side, and each row keeps only its own adapter's ranks. So any mix of
adapters costs the same two products, in a time that grows with the total rank that is loaded.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from msa_core.distributed.partition import Cut
from msa_core.layers.adapter import Adapter
from msa_core.layers.weights import Weights

# The adapter id of a row that has none. The others count from 0, in the order of loading.
NO_ADAPTER = -1


class LoraLinear:
    def __init__(self, weights: Weights, cuts: Mapping[str, Cut], adapters: Sequence[Adapter]) -> None:
        """`cuts` are projections of one input, fused into one product."""
        self.base = weights.linear(cuts)
        widths = [len(range(cut.outputs)[cut.rows]) for cut in cuts.values()]
        downs, ups, owners = [], [], []
        for adapter_id, adapter in enumerate(adapters):
            for index, (name, cut) in enumerate(cuts.items()):
                if name not in adapter.factors:
                    continue
                down, up = adapter.factors[name]
                padding = (sum(widths[:index]), sum(widths[index + 1 :]))
                downs.append(down[:, cut.columns])
                ups.append(torch.nn.functional.pad(up[cut.rows].T, padding))
                owners += [adapter_id] * len(down)
        self._adapted = bool(owners)
        if self._adapted:
            self._down = torch.cat(downs).T.to(weights.device, weights.dtype)  # [inputs, ranks]
            self._up = torch.cat(ups).to(weights.device, weights.dtype)  # [ranks, outputs]
            self._owners = torch.tensor(owners, dtype=torch.int32, device=weights.device)

    def __call__(self, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        """`adapter_ids` are None if no row has an adapter."""
        return self._add_adapters(self.base(x), x, adapter_ids)

    def add_to(self, out: Tensor, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        """Adds the product to `out`, in place."""
        return self._add_adapters(self.base.add_to(out, x), x, adapter_ids)

    def _add_adapters(self, out: Tensor, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        if adapter_ids is None or not self._adapted:
            return out
        ranks = (x @ self._down).masked_fill_(adapter_ids[:, None] != self._owners, 0)
        return out.addmm_(ranks, self._up)
