"""The tuned path: Llama, Qwen2, Qwen3, SmolLM3 and MSA, which differ in biases, QK-norm and which layers rotate."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor

from msa_core.checkpoint.config import DecoderConfig
from msa_core.distributed.group import Group
from msa_core.kernels import ops
from msa_core.layers.adapter import Adapter
from msa_core.layers.lora import LoraLinear
from msa_core.layers.rope import Rope, Rotation
from msa_core.layers.weights import HEAD, Weights
from msa_core.models.interface import Attention, Tokens


class LlamaLayer:
    """All of a layer, or one rank's heads and part of the MLP. It is two halves, with attention between them."""

    def __init__(
        self, config: DecoderConfig, weights: Weights, index: int, adapters: Sequence[Adapter], group: Group
    ) -> None:
        name = f"model.layers.{index}"
        self.qkv, self.output, self.gate_up, self.down = (
            LoraLinear(weights, {f"{name}.{key}": cut for key, cut in cuts.items()}, adapters)
            for cuts in group.partition.products(config)
        )
        self.config = config = group.partition.narrow(config)
        self.input_norm = weights.tensor(f"{name}.input_layernorm.weight", config.hidden_size)
        self.mlp_norm = weights.tensor(f"{name}.post_attention_layernorm.weight", config.hidden_size)
        self.qk_norm = None
        if config.qk_norm:
            q_norm = weights.tensor(f"{name}.self_attn.q_norm.weight", config.head_dim)
            k_norm = weights.tensor(f"{name}.self_attn.k_norm.weight", config.head_dim)
            self.qk_norm = torch.cat([q_norm.expand(config.heads, -1), k_norm.expand(config.kv_heads, -1)])
        self._group = group

    def project(self, hidden: Tensor, rotation: Rotation, adapter_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        config = self.config
        normed = ops.rms_norm(hidden, self.input_norm, config.norm_eps)
        qkv = self.qkv(normed, adapter_ids).view(len(hidden), -1, config.head_dim)
        ops.rotate_(qkv[:, : config.heads + config.kv_heads], *rotation, self.qk_norm, config.norm_eps)
        return self.split(qkv)

    def finish(self, hidden: Tensor, attended: Tensor, adapter_ids: Tensor | None) -> None:
        """Adds the attention's output and the MLP's to `hidden`."""
        self._add(hidden, self.output, attended.flatten(1), adapter_ids)
        normed = ops.rms_norm(hidden, self.mlp_norm, self.config.norm_eps)
        self._add(hidden, self.down, ops.silu_mul(self.gate_up(normed, adapter_ids)), adapter_ids)

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.config.heads
        return qkv[:, :heads], qkv[:, heads:].unflatten(1, (2, -1))

    def _add(self, hidden: Tensor, linear: LoraLinear, x: Tensor, adapter_ids: Tensor | None) -> None:
        if self._group.mesh.degree == 1:
            linear.add_to(hidden, x, adapter_ids)
        else:
            hidden += self._group.sum(linear(x, adapter_ids))


class LlamaDecoder:
    def __init__(self, config: DecoderConfig, weights: Weights, layers: Mapping[int, LlamaLayer], leads: bool) -> None:
        """`layers` are those of its pipeline stage. `leads` is True on a node's first rank."""
        self.config = config
        self.device = weights.device
        self.dtype = weights.dtype
        self.layers = layers
        self.rope = Rope(config.rope, config.head_dim, self.device, self.dtype)
        if leads:
            shape = (config.vocabulary, config.hidden_size)
            self.embeddings = weights.tensor("model.embed_tokens.weight", *shape)
            self._norm = weights.tensor("model.norm.weight", config.hidden_size)
            head = self.embeddings if config.tied_embeddings else weights.tensor("lm_head.weight", *shape)
            self._head = weights.linear_of(HEAD, head)
            # The routers are here, whichever stage has their layers.
            names = (f"model.layers.{index}.input_layernorm.weight" for index in range(config.depth))
            self._input_norms = [weights.tensor(name, config.hidden_size) for name in names]

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embeddings.index_select(0, token_ids)

    def forward(self, hidden: Tensor, tokens: Tokens, layers: range, attention: Attention) -> Tensor:
        for run, rotation in self.rotations(layers, tokens.positions):
            for index in run:
                layer = self.layers[index]
                q, kv = layer.project(hidden, rotation, tokens.adapter_ids)
                layer.finish(hidden, attention(index, q, kv), tokens.adapter_ids)
        return hidden

    def project(self, layer: int, hidden: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        [(_, rotation)] = self.rotations(range(layer, layer + 1), tokens.positions)
        return self.layers[layer].project(hidden, rotation, tokens.adapter_ids)

    def rotations(self, layers: range, positions: Tensor) -> list[tuple[Sequence[int], Rotation]]:
        """The layers in runs that turn alike. One that doesn't rotate has every token at position 0."""
        turning = self.rope.at(positions)
        if not self.config.unrotated:
            return [(layers, turning)]
        still = self.rope.at(torch.zeros_like(positions))
        runs = groupby(layers, self.config.unrotated.__contains__)
        return [(list(run), still if is_still else turning) for is_still, run in runs]

    def input_norm(self, layer: int, hidden: Tensor) -> Tensor:
        return ops.rms_norm(hidden, self._input_norms[layer], self.config.norm_eps)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return ops.rms_norm(hidden, self._norm, self.config.norm_eps)

    def logits(self, states: Tensor) -> Tensor:
        return self._head(states).float()
