"""The transformer, on packed tokens, with attention left to the caller.

Each layer is two halves, `project` and `finish`. What happens between them is what tells the
stages apart: encoding pools, prefill routes and fetches, decode reads blocks.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from msa_core.checkpoint.config import DecoderConfig
from msa_core.layers.rope import Rope, Rotation
from msa_core.layers.weights import Weights
from msa_core.models.layer import Halves, normalise


class Decoder:
    def __init__(self, config: DecoderConfig, weights: Weights, layers: Sequence[Halves]) -> None:
        self.config = config
        self.device = weights.device
        self.dtype = weights.dtype
        self.int8 = weights.int8
        self.layers = layers
        shape = (config.vocabulary, config.hidden_size)
        self.embeddings = weights.tensor("model.embed_tokens.weight", *shape)
        self._norm = weights.tensor("model.norm.weight", config.hidden_size)
        head = self.embeddings if config.tied_embeddings else weights.tensor("lm_head.weight", *shape)
        self._head = weights.linear_of(head)
        self._rope = Rope(config.rope, config.head_dim, self.device, self.dtype)

    def embed(self, token_ids: Sequence[int], positions: Sequence[int]) -> tuple[Tensor, Rotation]:
        ids, at = torch.tensor([token_ids, positions], device=self.device)
        return self.embeddings[ids], self._rope.at(at)

    def states(self, hidden: Tensor) -> Tensor:
        """The last layer's output, after the final norm."""
        return normalise(hidden, self.config.norm_eps) * self._norm

    def logits(self, states: Tensor) -> Tensor:
        return self._head(states).float()
