"""Stage 2's arithmetic: one forward pass over packed prompts that can pause to route."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, chain

import torch
from torch import Tensor

from msa_core.model.loader import Model
from prefill_node.encoder import projections
from prefill_node.prompt import Prompt

Prefixes = Callable[[tuple[int, ...]], list[Tensor]]


def prefix_cache(model: Model) -> Prefixes:
    """A prefix's KV at every layer. It sees no memory, so it serves every request and bank."""
    return lru_cache(maxsize=8)(partial(_prefix_kv, model))


def _prefix_kv(model: Model, token_ids: tuple[int, ...]) -> list[Tensor]:
    return [p.kv.clone() for _, p in projections(model, [token_ids], range(model.checkpoint.depth))]


class Forward:
    """Always rests between a layer's two halves, with `projection` ready for the router.

    `on_layer` gets each finished layer's KV, one tensor per prompt: its prefix, its memory, its tokens.
    """

    def __init__(
        self, model: Model, prompts: Sequence[Prompt], prefixes: Prefixes, on_layer: Callable[[Sequence[Tensor]], None]
    ) -> None:
        self._model = model
        self._on_layer = on_layer
        self._lengths = [len(prompt.token_ids) for prompt in prompts]
        self._prefixes = [prefixes(prompt.prefix_ids) if prompt.prefix_ids else None for prompt in prompts]
        self._hidden, self._rotation = model.decoder.embed(
            [*chain.from_iterable(prompt.token_ids for prompt in prompts)],
            [prompt.first_position + i for prompt in prompts for i in range(len(prompt.token_ids))],
        )
        self._layer = 0
        self.projection = model.decoder.layers[0].project(self._hidden, self._rotation)
        # The row at which each prompt begins, and the total.
        self.starts = [0, *accumulate(self._lengths)]
        # Pooled K/V for the layer at rest, by prompt. The caller fills it.
        self.memory: dict[int, list[Tensor]] = {}

    def run_to(self, layer: int) -> None:
        while self._layer < layer:
            self._finish_layer()
            self.projection = self._model.decoder.layers[self._layer].project(self._hidden, self._rotation)

    def logits(self) -> Tensor:
        """Runs to the end. One row per prompt, for the token after it."""
        self.run_to(self._model.checkpoint.depth - 1)
        self._finish_layer()
        return self._model.decoder.logits(self._hidden[[end - 1 for end in self.starts[1:]]])

    def _finish_layer(self) -> None:
        q, local = self.projection.q, self.projection.kv
        contexts = [
            [*([prefix[self._layer]] if prefix else []), *(m.to(q.device) for m in self.memory.get(i, ())), own]
            for i, (prefix, own) in enumerate(zip(self._prefixes, local.split(self._lengths), strict=True))
        ]
        kv = torch.cat([*chain(*contexts)])
        key_lengths = [sum(map(len, parts)) for parts in contexts]
        self._on_layer(kv.split(key_lengths))
        attended = self._model.attention.packed(q, kv, self._lengths, key_lengths)
        self._hidden = self._model.decoder.layers[self._layer].finish(self._hidden, attended)
        self._layer += 1
        self.memory = {}
