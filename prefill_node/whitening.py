"""Fits a router to an ordinary checkpoint, with no training.

Hidden states are dominated by a few directions that all text shares. Whitening evens those out, and
what is left of a chunk's mean is mostly its rare words, which is what a question has in common with it.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from msa_core.errors import InvalidArgument
from msa_core.model.loader import Model
from prefill_node.encoder import go_on, projections
from prefill_node.router import AdaptedRouter

# Added to each variance, as a share of their mean, so that directions the sample barely uses don't blow up.
_SHRINKAGE = 0.01


class Whitening:
    """Accumulates the moments of each layer's normalised input."""

    def __init__(self, model: Model, layers: Sequence[int], heads: int, head_dim: int) -> None:
        depth, hidden = model.decoder.config.depth, model.decoder.config.hidden_size
        if not layers or not all(0 <= layer < depth for layer in layers):
            raise InvalidArgument(f"router layers must be between 0 and {depth - 1}")
        if heads < 1 or head_dim < 1 or heads * head_dim > hidden:
            raise InvalidArgument(f"{heads} router heads of {head_dim} don't fit a hidden size of {hidden}")
        self._model = model
        self._shape = (heads, head_dim)
        self._count = 0
        self._sums = {layer: torch.zeros(hidden, dtype=torch.float64) for layer in layers}
        self._products = {layer: torch.zeros(hidden, hidden, dtype=torch.float64) for layer in layers}

    def observe(self, passages: Sequence[Sequence[int]], pause: Callable[[], None] = go_on) -> None:
        # A sequence's first token is an attention sink, unlike any other.
        *firsts, total = accumulate(map(len, passages), initial=0)
        rows = sorted(set(range(total)).difference(firsts))
        for layer, projection in projections(self._model, passages, list(self._sums), pause):
            states = projection.unit[rows].float()
            self._sums[layer] += states.sum(0).cpu()
            self._products[layer] += (states.T @ states).cpu()
        self._count += len(rows)

    def router(self, pause: Callable[[], None] = go_on) -> AdaptedRouter:
        if self._count < 2:
            raise InvalidArgument("there is no text to fit a router on")
        return AdaptedRouter({layer: self._matrix(layer, pause) for layer in self._sums})

    def _matrix(self, layer: int, pause: Callable[[], None]) -> Tensor:
        pause()
        heads, head_dim = self._shape
        mean = self._sums[layer] / self._count
        variances, directions = torch.linalg.eigh(self._products[layer] / self._count - torch.outer(mean, mean))
        # Ascending, so a narrower router keeps the directions of most variance.
        matrix: Tensor = (directions / (variances + _SHRINKAGE * variances.mean()).sqrt())[:, -heads * head_dim :]
        # Projecting the mean out centres the states without needing a bias.
        common = torch.nn.functional.normalize(mean @ matrix, dim=0)
        matrix = matrix - torch.outer(matrix @ common, common)
        return matrix.view(-1, head_dim, heads).transpose(1, 2).float()
