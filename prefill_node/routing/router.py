"""Routers turn a layer's input into routing keys and queries."""

from typing import Protocol, Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional

from msa_core.checkpoint import Architecture, NativeRouting
from msa_core.checkpoint.router_file import FORMAT_KEY, FORMAT_VERSION, RouterHeader
from msa_core.distributed.partition import Cut
from msa_core.errors import Corrupt, Mismatch
from msa_core.layers.weights import Weights
from msa_core.models.interface import Decoder
from msa_core.routing import Reductions
from prefill_node.routing.layer_input import LayerInput


class Router(Protocol):
    layers: tuple[int, ...]
    # The tokens that are pooled into one key.
    chunk_tokens: int

    def source(self, tokens: LayerInput) -> Tensor:
        """What keys are made of, per token. Keys are linear in it, so it is pooled first."""
        ...

    def keys(self, layer: int, pooled: Tensor) -> Tensor:
        """[chunks, heads, head size], from the pooled `source`."""
        ...

    def query(self, tokens: LayerInput, how: Reductions, cosine: bool) -> Tensor:
        """The folded query of the routing tokens: float32 [tokens, group, heads, head size]."""
        ...


class NativeRouter:
    """The router that an MSA checkpoint was trained with."""

    def __init__(self, settings: NativeRouting, decoder: Decoder, weights: Weights) -> None:
        self.layers = settings.layers
        self.chunk_tokens = settings.chunk_tokens
        self._decoupled = settings.decoupled
        self._config = config = decoder.config
        hidden = config.hidden_size
        self._projections = {
            (layer, kind): weights.linear(
                {f"model.layers.{layer}.self_attn.router_{kind}_proj.0": Cut(heads * config.head_dim, hidden)}
            )
            for layer in (self.layers if settings.decoupled else ())
            for kind, heads in (("q", config.heads), ("k", config.kv_heads))
        }

    def source(self, tokens: LayerInput) -> Tensor:
        return tokens.normed if self._decoupled else tokens.kv[:, 0]

    def keys(self, layer: int, pooled: Tensor) -> Tensor:
        keys = self._projections[layer, "k"](pooled) if self._decoupled else pooled
        return keys.view(len(keys), self._config.kv_heads, -1)

    def query(self, tokens: LayerInput, how: Reductions, cosine: bool) -> Tensor:
        q = self._projections[tokens.layer, "q"](tokens.normed) if self._decoupled else tokens.q
        # Query head h pairs with key head h // group.
        q = q.float().reshape(len(q), self._config.kv_heads, -1, self._config.head_dim).transpose(1, 2)
        if cosine:
            q = functional.normalize(q, dim=-1)
        return fold(q if cosine and self._decoupled else q * self._config.head_dim**-0.5, how)


class AdaptedRouter:
    """One fitted matrix per layer, [hidden, heads, head size], for keys and queries alike."""

    def __init__(self, matrices: dict[int, Tensor]) -> None:
        self.layers = tuple(sorted(matrices))
        self.chunk_tokens = Architecture.ADAPTED_CHUNK_TOKENS
        self.matrices = matrices

    @classmethod
    def from_bytes(cls, data: bytes, decoder: Decoder) -> Self:
        header, config = RouterHeader.read(data), decoder.config
        if header.layers[0] < 0 or header.layers[-1] >= config.depth or header.shape[0] != config.hidden_size:
            raise Mismatch("the router doesn't fit this model")
        try:
            matrices = {int(name.removeprefix("layer.")): m for name, m in safetensors.torch.load(data).items()}
        except (SafetensorError, KeyError) as error:
            raise Corrupt(f"the router's file is damaged: {error}") from None
        if not all(matrix.float().isfinite().all() for matrix in matrices.values()):
            raise Corrupt("the router's file is damaged: not all of its numbers are finite")
        return cls({layer: matrix.to(decoder.device, torch.float32) for layer, matrix in matrices.items()})

    def to_bytes(self) -> bytes:
        tensors = {f"layer.{layer}": matrix.cpu().contiguous() for layer, matrix in self.matrices.items()}
        return safetensors.torch.save(tensors, {FORMAT_KEY: str(FORMAT_VERSION)})

    def source(self, tokens: LayerInput) -> Tensor:
        return tokens.unit

    def keys(self, layer: int, pooled: Tensor) -> Tensor:
        return torch.einsum("ch,hnd->cnd", pooled.float(), self.matrices[layer])

    def query(self, tokens: LayerInput, how: Reductions, cosine: bool) -> Tensor:
        states = tokens.unit.float()
        if how.query == "mean":
            # Whitening makes rare tokens long. Averaging before normalising keeps that weighting.
            states = states.mean(0, keepdim=True)
        return fold(functional.normalize(self.keys(tokens.layer, states), dim=-1)[:, None], how)


def fold(q: Tensor, how: Reductions) -> Tensor:
    """Does before the product every reduction that is linear, which is what makes scoring cheap."""
    if how.query == "last":
        q = q[-1:]
    if how.head == "max":
        return q.contiguous()
    q = q.mean(1, keepdim=True) / q.shape[2]
    return q.mean(0, keepdim=True) if how.query == "mean" else q
