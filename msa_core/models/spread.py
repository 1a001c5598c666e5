"""Layers that are spread over ranks, made to look whole.

Prefill routes, caches and sends KV between a layer's halves, so all heads are joined on the first
rank there. What leaves the node is then the same at any degree.
"""

from collections.abc import Sequence

from torch import Tensor

from msa_core.attention.interface import Packed
from msa_core.checkpoint.config import DecoderConfig
from msa_core.distributed.group import ByHead, Group
from msa_core.layers.lora import Mixture
from msa_core.layers.rope import Rotation
from msa_core.models.layer import Layer, Projection


class Spread:
    """Every rank has one, and runs its `functions`."""

    def __init__(self, group: Group, config: DecoderConfig, layers: Sequence[Layer], attention: Packed) -> None:
        self.group = group
        self.kv_heads = config.kv_heads
        self.functions = (self.project, self.attend, self.finish)
        self._layers = layers
        self._attention = attention

    def packed(self, q: Tensor, kv: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int]) -> Tensor:
        split = (ByHead(tensor, self.kv_heads) for tensor in (q, kv))
        return self.group.run(self.attend, *split, query_lengths, key_lengths)

    def project(self, layer: int, hidden: Tensor, rotation: Sequence[Tensor], mixture: Mixture) -> Projection:
        unit, normed, q, kv = self._layers[layer].project(hidden, Rotation(*rotation), mixture)
        return Projection(unit, normed, self.group.join(q, self.kv_heads), self.group.join(kv, self.kv_heads))

    def attend(self, q: Tensor, kv: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int]) -> Tensor:
        return self.group.join(self._attention.packed(q, kv, query_lengths, key_lengths), self.kv_heads)

    def finish(self, layer: int, hidden: Tensor, attended: Tensor, mixture: Mixture) -> Tensor:
        return self._layers[layer].finish(hidden, attended, mixture)


class SpreadLayer:
    def __init__(self, spread: Spread, index: int) -> None:
        self._spread = spread
        self._index = index

    def project(self, hidden: Tensor, rotation: Rotation, mixture: Mixture = None) -> Projection:
        return self._spread.group.run(self._spread.project, self._index, hidden, rotation, mixture)

    def finish(self, hidden: Tensor, attended: Tensor, mixture: Mixture = None) -> Tensor:
        spread = self._spread
        return spread.group.run(spread.finish, self._index, hidden, ByHead(attended, spread.kv_heads), mixture)
