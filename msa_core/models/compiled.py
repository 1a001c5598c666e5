"""The Llama family with rounded weights, in the CPU kernels: a call for each half of a layer, or one for a whole step.

The kernels know no adapters, so a batch that has one takes the products one by one.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from msa_core.attention.compiled import CompiledAttention, describe_batch, describe_pool
from msa_core.checkpoint.config import DecoderConfig
from msa_core.distributed.group import Group
from msa_core.kernels import structures
from msa_core.kernels.library import address
from msa_core.layers.adapter import Adapter
from msa_core.layers.attention import PagedAttention
from msa_core.layers.linear import RoundedLinear
from msa_core.layers.rope import Rotation
from msa_core.layers.weights import Weights
from msa_core.models.interface import Attention, Tokens
from msa_core.models.llama import LlamaDecoder, LlamaLayer


class CompiledLayer(LlamaLayer):
    def __init__(
        self, config: DecoderConfig, weights: Weights, index: int, adapters: Sequence[Adapter], group: Group
    ) -> None:
        super().__init__(config, weights, index, adapters, group)
        assert weights.kernels and group.mesh.degree == 1
        self.kernels = weights.kernels
        linears = (product.base for product in (self.qkv, self.output, self.gate_up, self.down))
        self.structure = structures.Layer(
            *(linear.matrix for linear in linears if isinstance(linear, RoundedLinear)),
            *map(address, (self.input_norm, self.mlp_norm, self.qk_norm)),
            *(config.hidden_size, config.heads, config.kv_heads, config.head_dim, config.norm_eps),
        )

    def project(self, hidden: Tensor, rotation: Rotation, adapter_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        if adapter_ids is not None:
            return super().project(hidden, rotation, adapter_ids)
        config = self.config
        qkv = hidden.new_empty(len(hidden), config.heads + 2 * config.kv_heads, config.head_dim)
        self.kernels("project", self.structure, hidden.contiguous(), *rotation, len(hidden), qkv)
        return self.split(qkv)

    def finish(self, hidden: Tensor, attended: Tensor, adapter_ids: Tensor | None) -> None:
        if adapter_ids is not None:
            super().finish(hidden, attended, adapter_ids)
        else:
            self.kernels("finish", self.structure, hidden, attended.contiguous(), len(hidden))


class CompiledDecoder(LlamaDecoder):
    def __init__(
        self, config: DecoderConfig, weights: Weights, layers: Mapping[int, CompiledLayer], leads: bool
    ) -> None:
        super().__init__(config, weights, layers, leads)
        self._first_layer = min(layers)
        self._kernels = layers[self._first_layer].kernels
        self._structures = (structures.Layer * len(layers))(*(layer.structure for layer in layers.values()))

    def forward(self, hidden: Tensor, tokens: Tokens, layers: range, attention: Attention) -> Tensor:
        if not (isinstance(attention, PagedAttention) and _fuses(attention) and tokens.adapter_ids is None):
            return super().forward(hidden, tokens, layers, attention)
        for run, rotation in self.rotations(layers, tokens.positions):
            first = self._structures[run[0] - self._first_layer]
            pool = describe_pool(attention.cache.layers[run[0]])
            batch = describe_batch(attention.metadata, run[0])
            self._kernels("step", first, len(run), hidden, *rotation, len(hidden), pool, batch)
        return hidden


def _fuses(attention: PagedAttention) -> bool:
    """True if the kernel can attend by itself, and nobody waits for a layer's KV."""
    return isinstance(attention.backend, CompiledAttention) and attention.on_stored is None
