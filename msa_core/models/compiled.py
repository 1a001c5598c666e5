"""Layers with int8 weights, in the compiled kernels: a call for each half, or one for a whole decode step."""

from collections.abc import Collection, Sequence

from torch import Tensor

from msa_core.attention.compiled import Sequences, describe_pool
from msa_core.checkpoint.config import DecoderConfig
from msa_core.distributed.group import Group
from msa_core.kernels import structures
from msa_core.kernels.library import address
from msa_core.layers.adapter import Adapter
from msa_core.layers.linear import Int8Linear
from msa_core.layers.lora import Mixture
from msa_core.layers.rope import Rotation
from msa_core.layers.weights import Weights
from msa_core.models.layer import Layer, Projection


class CompiledLayer(Layer):
    """A whole layer. The kernels know no adapters, so a batch that has one takes the products one by one."""

    def __init__(
        self, config: DecoderConfig, weights: Weights, index: int, adapters: Collection[Adapter], group: Group
    ) -> None:
        super().__init__(config, weights, index, adapters, group)
        assert weights.kernels and group.part.degree == 1
        self.kernels = weights.kernels
        linears = (product.base for product in (self._qkv, self._output, self._gate_up, self._down))
        self.structure = structures.Layer(
            *(linear.matrix for linear in linears if isinstance(linear, Int8Linear)),
            *map(address, (self._input_norm, self._mlp_norm, self._qk_norm)),
            *(config.hidden_size, config.heads, config.kv_heads, config.head_dim, config.norm_eps),
        )

    def project(self, hidden: Tensor, rotation: Rotation, mixture: Mixture = None) -> Projection:
        if mixture:
            return super().project(hidden, rotation, mixture)
        config, rows = self._config, len(hidden)
        unit, normed = hidden.new_empty(2, *hidden.shape)
        qkv = hidden.new_empty(rows, config.heads + 2 * config.kv_heads, config.head_dim)
        self.kernels("project", self.structure, hidden.contiguous(), *rotation, rows, unit, normed, qkv)
        return self._projection(unit, normed, qkv)

    def finish(self, hidden: Tensor, attended: Tensor, mixture: Mixture = None) -> Tensor:
        if mixture:
            return super().finish(hidden, attended, mixture)
        hidden = hidden.new_empty(hidden.shape).copy_(hidden)
        self.kernels("finish", self.structure, hidden, attended.contiguous(), len(hidden))
        return hidden


class CompiledStack:
    def __init__(self, layers: Sequence[CompiledLayer]) -> None:
        self.layers = layers
        self._structures = (structures.Layer * len(layers))(*(layer.structure for layer in layers))

    def step(self, hidden: Tensor, rotation: Rotation, pool: Tensor, batch: Sequences) -> None:
        """Takes `hidden` through every layer, in place, and writes its KV to the pool."""
        layers = (self._structures, len(self.layers))
        self.layers[0].kernels("step", *layers, hidden, *rotation, len(hidden), describe_pool(pool), batch)
