"""One layer of the transformer, in PyTorch. It is two halves, with attention between them left to the caller."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from msa_core.checkpoint.config import DecoderConfig
from msa_core.distributed.group import Group
from msa_core.layers.adapter import Adapter
from msa_core.layers.lora import Mixture, Product
from msa_core.layers.rope import Rotation
from msa_core.layers.weights import Weights


class Projection(NamedTuple):
    """A layer's first half."""

    unit: Tensor  # [tokens, hidden]: the input, RMS-normalised
    normed: Tensor  # [tokens, hidden]: `unit` times the norm's weight
    q: Tensor  # [tokens, heads, head size], rotated
    kv: Tensor  # [tokens, 2, KV heads, head size], K rotated


class Halves(Protocol):
    def project(self, hidden: Tensor, rotation: Rotation, mixture: Mixture = None) -> Projection: ...

    def finish(self, hidden: Tensor, attended: Tensor, mixture: Mixture = None) -> Tensor:
        """`attended` is [tokens, heads, head size]."""
        ...


class Layer:
    """All of it, or one rank's heads and part of the MLP."""

    def __init__(
        self, config: DecoderConfig, weights: Weights, index: int, adapters: Collection[Adapter], group: Group
    ) -> None:
        name, products = f"model.layers.{index}", group.part.products(config)
        self._qkv, self._output, self._gate_up, self._down = (
            Product(weights, {f"{name}.{key}": cut for key, cut in cuts.items()}, adapters) for cuts in products
        )
        self._config = config = group.part.narrow(config)
        self._sum = group.sum
        self._input_norm = weights.tensor(f"{name}.input_layernorm.weight", config.hidden_size)
        self._mlp_norm = weights.tensor(f"{name}.post_attention_layernorm.weight", config.hidden_size)
        self._qk_norm = None
        if config.qk_norm:
            q_norm = weights.tensor(f"{name}.self_attn.q_norm.weight", config.head_dim).expand(config.heads, -1)
            k_norm = weights.tensor(f"{name}.self_attn.k_norm.weight", config.head_dim).expand(config.kv_heads, -1)
            self._qk_norm = torch.cat([q_norm, k_norm])

    def project(self, hidden: Tensor, rotation: Rotation, mixture: Mixture = None) -> Projection:
        config = self._config
        unit = normalise(hidden, config.norm_eps)
        normed = unit * self._input_norm
        qkv = self._qkv(normed, mixture).view(len(hidden), -1, config.head_dim)
        qk = qkv[:, : config.heads + config.kv_heads]
        qk.copy_(rotation(qk if self._qk_norm is None else normalise(qk, config.norm_eps) * self._qk_norm))
        return self._projection(unit, normed, qkv)

    def finish(self, hidden: Tensor, attended: Tensor, mixture: Mixture = None) -> Tensor:
        hidden = hidden + self._sum(self._output(attended.flatten(1), mixture))
        gate, up = self._gate_up(normalise(hidden, self._config.norm_eps) * self._mlp_norm, mixture).chunk(2, -1)
        return hidden + self._sum(self._down(functional.silu(gate).mul_(up), mixture))

    def _projection(self, unit: Tensor, normed: Tensor, qkv: Tensor) -> Projection:
        heads = self._config.heads
        return Projection(unit, normed, qkv[:, :heads], qkv[:, heads:].unflatten(1, (2, -1)))


def normalise(x: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=eps)
