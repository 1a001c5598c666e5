"""One layer of the transformer, in PyTorch. It is two halves, with attention between them left to the caller."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from msa_core.model.config import DecoderConfig
from msa_core.model.rope import Rotation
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
        unit = normalise(hidden, config.norm_eps)
        normed = unit * self._input_norm
        qkv = self._qkv(normed).view(len(hidden), -1, config.head_dim)
        qk = qkv[:, : config.heads + config.kv_heads]
        qk.copy_(rotation(qk if self._qk_norm is None else normalise(qk, config.norm_eps) * self._qk_norm))
        return self._projection(unit, normed, qkv)

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """`attended` is [tokens, heads, head size]."""
        hidden = hidden + self._output(attended.flatten(1))
        gate, up = self._gate_up(normalise(hidden, self._config.norm_eps) * self._mlp_norm).chunk(2, -1)
        return hidden + self._down(functional.silu(gate).mul_(up))

    def _projection(self, unit: Tensor, normed: Tensor, qkv: Tensor) -> Projection:
        heads = self._config.heads
        return Projection(unit, normed, qkv[:, :heads], qkv[:, heads:].unflatten(1, (2, -1)))


def normalise(x: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=eps)
