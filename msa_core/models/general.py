"""The general path: any decoder of transformers, through its own modules, calling our attention in place of its own."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_outputs import BaseModelOutput

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.config import DecoderConfig
from msa_core.errors import MsaError, Unsupported, describe
from msa_core.layers.weights import Weights
from msa_core.models.interface import Attention, Tokens
from msa_core.models.modules import load_modules

_ATTENTION = "msa"
# What an attention layer may pass that changes its result, and that we lack.
_LACKING = {
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
    "alibi": "ALiBi",
    "indices": "sparse attention",
}
_PROBE_TOKENS = 3


class _Step(NamedTuple):
    attention: Attention
    # Layers attend in their order, so this numbers them.
    layers: Iterator[int]


_STEP = ContextVar[_Step]("step")


@contextlib.contextmanager
def _attending(attention: Attention, first_layer: int) -> Iterator[None]:
    before = _STEP.set(_Step(attention, count(first_layer)))
    try:
        yield
    finally:
        _STEP.reset(before)


class GeneralDecoder:
    """It runs all of its layers at once, final norm included, and on one rank."""

    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig, weights: Weights) -> None:
        AttentionInterface.register(_ATTENTION, _attend)
        self.config = config
        self.device = weights.device
        self.dtype = weights.dtype
        self._model, self._mtp = load_modules(checkpoint, weights, _ATTENTION)
        self._embeddings = self._model.get_input_embeddings()
        body = self._model.get_decoder()
        for module in chain(body.modules(), self._mtp.modules() if self._mtp else ()):
            if hasattr(module, "expand_kv"):
                module.expand_kv = _unexpanded
        # From here on the whole model only turns states into logits, with whatever scale or cap its family has.
        self._body = body.forward
        body.forward = lambda *_, inputs_embeds, **__: _BodyOutput(last_hidden_state=inputs_embeds)
        self._require_servable(checkpoint.name)

    def embed(self, token_ids: Tensor) -> Tensor:
        embedded: Tensor = self._embeddings(token_ids)
        return embedded

    def forward(self, hidden: Tensor, tokens: Tokens, layers: range, attention: Attention) -> Tensor:
        assert len(layers) == self.config.depth
        with _attending(attention, first_layer=0):
            output = self._body(inputs_embeds=hidden[None], position_ids=tokens.positions[None].long(), use_cache=False)
        states: Tensor = output.last_hidden_state[0]
        return states

    def look_ahead(self, states: Tensor, following: Tensor, tokens: Tokens, attention: Attention) -> Tensor:
        positions = tokens.positions[None].long() + 1
        with _attending(attention, first_layer=self.config.depth - 1):
            ahead: Tensor = self._mtp.forward_layer(0, states[None], positions, None, None, self.embed(following)[None])
        return ahead[0]

    def see(self, tile: Tensor) -> Tensor:
        pixels = tile.to(self.device, self.dtype)[None, None]
        embeddings: Tensor = self._model.get_image_features(pixels, return_dict=True).pooler_output
        return embeddings[0]

    def project(self, layer: int, hidden: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        raise NotImplementedError("only a native checkpoint routes")

    def input_norm(self, layer: int, hidden: Tensor) -> Tensor:
        raise NotImplementedError("only a native checkpoint routes")

    def final_norm(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self._model(inputs_embeds=states[None], use_cache=False).logits
        return logits[0].float()

    @torch.inference_mode()
    def _require_servable(self, name: str) -> None:
        """Runs a few tokens, so that what can't work is refused at start-up."""
        slots = []

        def noting(layer: int, q: Tensor, kv: Tensor) -> Tensor:
            slots.append(tuple(kv.shape[1:]))
            return q

        ids = torch.arange(_PROBE_TOKENS, device=self.device, dtype=torch.int32)
        try:
            states = self.forward(self.embed(ids), Tokens(ids), range(self.config.depth), noting)
            self.logits(self.look_ahead(states, ids, Tokens(ids), noting) if self._mtp else states)
        except MsaError as error:
            raise Unsupported(f"{name} has {error}, which can't be served") from None
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise Unsupported(f"{name} can't run a packed batch from its embeddings alone: {describe(error)}") from None
        if slots != [self.config.slot_shape] * self.config.depth:
            raise Unsupported(f"the layers of {name} don't each attend once, with keys and values of one shape")


@dataclass
class _BodyOutput(BaseModelOutput):
    """Each family copies some fields of its own from it, all of which may be None."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def _unexpanded(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    """Latent attention then gives its latent as the keys, and the keys' rotated part as the values."""
    return latent, rotated


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    """As transformers calls it, with [1, heads, tokens, size]. The back end has the windows and the cap."""
    if lacking := [name for argument, name in _LACKING.items() if more.get(argument) is not None]:
        raise Unsupported(lacking[0])
    if attention_mask is not None:  # Transformers makes none for us.
        raise Unsupported("an attention mask of its own")
    if getattr(module, "is_causal", True) is False:
        raise Unsupported("attention in both directions")
    attention, layers = _STEP.get()
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scaling = scaling or q.shape[-1] ** -0.5
    if hasattr(module, "expand_kv"):
        return _attend_latent(module, attention, next(layers), q, torch.cat([k, v], -1), scaling)[None], None
    if k.shape != v.shape:
        raise Unsupported("keys and values of different sizes")
    return attention(next(layers), _scaled(q, scaling), torch.stack([k, v], 1))[None], None


def _attend_latent(module: Any, attention: Attention, layer: int, q: Tensor, latent: Tensor, scaling: float) -> Tensor:
    """What would expand the latent is applied to the queries and to the result instead, so only the latent is kept."""
    unrotated = module.qk_nope_head_dim
    expansion = module.kv_b_proj.weight.unflatten(0, (q.shape[1], -1))
    to_keys, to_values = expansion[:, :unrotated], expansion[:, unrotated:]
    absorbed = torch.cat([torch.einsum("thd,hdr->thr", q[..., :unrotated], to_keys), q[..., unrotated:]], -1)
    attended = attention(layer, _scaled(absorbed, scaling), latent.view(len(latent), 2, 1, -1))
    return torch.einsum("thr,hdr->thd", attended[..., : expansion.shape[-1]], to_values)


def _scaled(q: Tensor, scaling: float) -> Tensor:
    """Our attention always divides by the root of the head's size."""
    factor = scaling * math.sqrt(q.shape[-1])
    return (q if math.isclose(factor, 1) else q * factor).contiguous()
