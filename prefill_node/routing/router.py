"""The router that an MSA checkpoint was trained with: from a layer's input to routing keys and queries."""

from torch import Tensor
from torch.nn import functional

from msa_core.checkpoint import NativeRouting
from msa_core.distributed.partition import Cut
from msa_core.layers.weights import Weights
from msa_core.models.interface import Decoder
from msa_core.routing import Reductions
from prefill_node.routing.layer_input import LayerInput


class Router:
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
        """What keys are made of, per token. Keys are linear in it, so it is pooled first."""
        return tokens.normed if self._decoupled else tokens.kv[:, 0]

    def keys(self, layer: int, pooled: Tensor) -> Tensor:
        """[chunks, heads, head size], from the pooled `source`."""
        keys = self._projections[layer, "k"](pooled) if self._decoupled else pooled
        return keys.view(len(keys), self._config.kv_heads, -1)

    def query(self, tokens: LayerInput, how: Reductions, cosine: bool) -> Tensor:
        """The folded query of the routing tokens: float32 [tokens, group, heads, head size]."""
        q = self._projections[tokens.layer, "q"](tokens.normed) if self._decoupled else tokens.q
        # Query head h pairs with key head h // group.
        q = q.float().reshape(len(q), self._config.kv_heads, -1, self._config.head_dim).transpose(1, 2)
        if cosine:
            q = functional.normalize(q, dim=-1)
        return fold(q if cosine and self._decoupled else q * self._config.head_dim**-0.5, how)


def fold(q: Tensor, how: Reductions) -> Tensor:
    """Does before the product every reduction that is linear, which is what makes scoring cheap."""
    if how.query == "last":
        q = q[-1:]
    if how.head == "max":
        return q.contiguous()
    q = q.mean(1, keepdim=True) / q.shape[2]
    return q.mean(0, keepdim=True) if how.query == "mean" else q
