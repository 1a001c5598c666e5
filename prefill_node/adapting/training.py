"""Trains one layer's matrix. The backbone is frozen, so its pooled states are all that this needs."""

from collections.abc import Callable

import torch
from torch import Tensor

from prefill_node.adapting.exam import Exam

_BATCH = 256
# At a width of 576. Each step of Adam moves every entry by about this, which adds up over a row.
_RATE = 3e-4


def train(exam: Exam, layer: int, matrix: Tensor, steps: int, pause: Callable[[], None]) -> Tensor:
    """It learns a map of the whitened space, starting from the identity, so that a short run can't undo the fit."""
    whitened = exam.states(layer, matrix)
    with torch.inference_mode(False), torch.enable_grad():
        queries, keys = (states.flatten(1).clone() for states in whitened)
        width, chance = keys.shape[1], torch.Generator().manual_seed(layer)
        mixing = torch.eye(width, device=keys.device, requires_grad=True)
        optimizer = torch.optim.Adam([mixing], _RATE * 576 / width)
        # However few a user's questions are, they make up half of a batch.
        weights = 1 / exam.labelled.long().bincount()[exam.labelled.long()]
        for _ in range(steps):
            rows = torch.multinomial(weights, _BATCH, replacement=True, generator=chance)
            mixed = ((states @ mixing).unflatten(1, matrix.shape[1:]) for states in (queries[rows], keys))
            optimizer.zero_grad()
            exam.loss(exam.scores(*mixed), rows).backward()
            optimizer.step()
            pause()
    return (matrix.flatten(1) @ mixing.detach()).view(matrix.shape)
