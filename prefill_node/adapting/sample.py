"""What a router is fitted on: each layer's input, pooled over passages' chunks and over questions."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor

from msa_core.models.loader import Model
from prefill_node.encoding.encoder import chunk_lengths, layer_inputs, pooling


class Sample:
    def __init__(self, model: Model, layers: Sequence[int], pause: Callable[[], None]) -> None:
        hidden = model.decoder.config.hidden_size
        self._model = model
        self._pause = pause
        self._layers = layers
        self._chunks: dict[int, list[Tensor]] = {layer: [] for layer in layers}
        self._questions: dict[int, list[Tensor]] = {layer: [] for layer in layers}
        # By passage.
        self.chunk_counts: list[int] = []
        # The moments of the tokens that count.
        self.tokens = 0
        self.sums = {layer: torch.zeros(hidden, dtype=torch.float64) for layer in layers}
        self.products = {layer: torch.zeros(hidden, hidden, dtype=torch.float64) for layer in layers}

    def read_passages(self, passages: Sequence[Sequence[int]], counted: bool) -> None:
        # A sequence's first token is an attention sink, unlike any other.
        *firsts, total = accumulate(map(len, passages), initial=0)
        rows = sorted(set(range(total)).difference(firsts)) if counted else []
        lengths = chunk_lengths(passages, self._model.checkpoint.ADAPTED_CHUNK_TOKENS)
        pool = pooling(self._model, [*chain(*lengths)])
        for tokens in layer_inputs(self._model, passages, self._layers, self._pause):
            layer = tokens.layer
            self._chunks[layer].append(pool(tokens.unit.float()))
            states = tokens.unit[rows].float()
            self.sums[layer] += states.sum(0).cpu()
            self.products[layer] += (states.T @ states).cpu()
        self.tokens += len(rows)
        self.chunk_counts += map(len, lengths)

    def read_questions(self, prompts: Sequence[Sequence[int]], prefix: int) -> None:
        """Each prompt begins with `prefix` tokens that don't route."""
        pool = pooling(self._model, [length for prompt in prompts for length in (prefix, len(prompt) - prefix)])
        for tokens in layer_inputs(self._model, prompts, self._layers, self._pause):
            self._questions[tokens.layer].append(pool(tokens.unit.float())[1::2])

    def chunks(self, layer: int, passages: int | None = None) -> Tensor:
        """Of the first so many passages."""
        return torch.cat(self._chunks[layer])[: sum(self.chunk_counts[:passages])]

    def questions(self, layer: int) -> Tensor:
        return torch.cat([self._chunks[layer][0][:0], *self._questions[layer]])
