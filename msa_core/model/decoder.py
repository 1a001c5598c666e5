"""The transformer, on packed tokens, with attention left to the caller.

Each layer is two halves, `project` and `finish`. What happens between them is what tells the
stages apart: encoding pools, prefill routes and fetches, decode reads blocks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from msa_core.model.config import DecoderConfig
from msa_core.model.linear import Linear
from msa_core.model.rope import Rope, Rotation
from msa_core.model.weights import Weights


class Projection(NamedTuple):
    """A layer's first half."""

    unit: Tensor  # [tokens, hidden]: the input, RMS-normalised
    normed: Tensor  # [tokens, hidden]: `unit` times the norm's weight
    q: Tensor  # [tokens, heads, head size], rotated
    kv: Tensor  # [tokens, 2, KV heads, head size], K rotated


class Layer:
    def __init__(self, config: DecoderConfig, weights: Weights, name: str) -> None:
        self._config = config
        hidden, head_dim = config.hidden_size, config.head_dim
        q_size, kv_size = config.heads * head_dim, config.kv_heads * head_dim
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"

        self._input_norm = weights.tensor(f"{name}.input_layernorm.weight", hidden)
        self._qkv = weights.linear(
            hidden, {f"{attention}.q_proj": q_size, f"{attention}.k_proj": kv_size, f"{attention}.v_proj": kv_size}
        )
        self._qk_norm = None
        if config.qk_norm:
            q_norm = weights.tensor(f"{attention}.q_norm.weight", head_dim).expand(config.heads, -1)
            k_norm = weights.tensor(f"{attention}.k_norm.weight", head_dim).expand(config.kv_heads, -1)
            self._qk_norm = torch.cat([q_norm, k_norm])
        self._output = weights.linear(q_size, {f"{attention}.o_proj": hidden})
        self._mlp_norm = weights.tensor(f"{name}.post_attention_layernorm.weight", hidden)
        self._gate_up = weights.linear(hidden, {f"{mlp}.gate_proj": config.mlp_size, f"{mlp}.up_proj": config.mlp_size})
        self._down = weights.linear(config.mlp_size, {f"{mlp}.down_proj": hidden})

    def project(self, hidden: Tensor, rotation: Rotation) -> Projection:
        config = self._config
        unit = _normalise(hidden, config.norm_eps)
        normed = unit * self._input_norm
        qkv = self._qkv(normed).view(len(hidden), -1, config.head_dim)
        qk = qkv[:, : config.heads + config.kv_heads]
        qk.copy_(rotation(qk if self._qk_norm is None else _normalise(qk, config.norm_eps) * self._qk_norm))
        kv = qkv[:, config.heads :].unflatten(1, (2, config.kv_heads))
        return Projection(unit, normed, qkv[:, : config.heads], kv)

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """`attended` is [tokens, heads, head size]."""
        hidden = hidden + self._output(attended.flatten(1))
        gate, up = self._gate_up(_normalise(hidden, self._config.norm_eps) * self._mlp_norm).chunk(2, -1)
        return hidden + self._down(functional.silu(gate).mul_(up))


class Decoder:
    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        self.config = config
        self.device = weights.device
        self.dtype = weights.dtype
        self.layers = [Layer(config, weights, f"model.layers.{index}") for index in range(config.depth)]
        shape = (config.vocabulary, config.hidden_size)
        self._embeddings = weights.tensor("model.embed_tokens.weight", *shape)
        self._norm = weights.tensor("model.norm.weight", config.hidden_size)
        self._head = Linear(self._embeddings if config.tied_embeddings else weights.tensor("lm_head.weight", *shape))
        self._rope = Rope(config.rope, config.head_dim, self.device, self.dtype)

    def embed(self, token_ids: Sequence[int], positions: Sequence[int]) -> tuple[Tensor, Rotation]:
        ids, at = torch.tensor([token_ids, positions], device=self.device)
        return self._embeddings[ids], self._rope.at(at)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(_normalise(hidden, self.config.norm_eps) * self._norm).float()


def _normalise(x: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=eps)
