"""What the engine asks of a model.

A model runs any range of its layers over packed tokens, and leaves attention to the caller. Encoding,
prefill and decode differ only in the `Attention` that they pass. So a pipeline stage is a range of
layers, and a model made of other modules needs only to call `attention` where it would attend.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from msa_core.checkpoint.config import DecoderConfig


class Tokens(NamedTuple):
    """What a layer needs to know of each row of a batch. Both are int32 [tokens]."""

    positions: Tensor
    # None if no row has a LoRA adapter.
    adapter_ids: Tensor | None = None


class Attention(Protocol):
    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        """`q` is [tokens, heads, head size], as is the result, and `kv` is [tokens, 2, KV heads, head size].

        Both are rotated, and hold this rank's heads.
        """
        ...


class Decoder(Protocol):
    """A rank runs only its stage's layers. Only the first has the embeddings, the output head and `input_norm`."""

    config: DecoderConfig
    device: torch.device
    dtype: torch.dtype

    def embed(self, token_ids: Tensor) -> Tensor: ...

    def forward(self, hidden: Tensor, tokens: Tokens, layers: range, attention: Attention) -> Tensor:
        """From the input of the first of `layers` to the output of the last. It may overwrite `hidden`."""
        ...

    def project(self, layer: int, hidden: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The `q` and `kv` that a layer would attend with. Only a native checkpoint is asked."""
        ...

    def input_norm(self, layer: int, hidden: Tensor) -> Tensor:
        """A layer's input as its projections, and a native router's, see it."""
        ...

    def final_norm(self, hidden: Tensor) -> Tensor: ...

    def logits(self, states: Tensor) -> Tensor:
        """float32 [rows, vocabulary], from the output of `final_norm`."""
        ...


class MultiTokenPredictor(Protocol):
    """A checkpoint's own draft: one more layer, whose KV is the last layer of the pool."""

    def look_ahead(self, states: Tensor, following: Tensor, tokens: Tokens, attention: Attention) -> Tensor:
        """From each token's final state and the id that follows it, the state whose logits guess the one after that."""
        ...


class VisionEncoder(Protocol):
    def see(self, tile: Tensor) -> Tensor:
        """From [channels, height, width] to what stands in place of the tile's tokens' embeddings."""
        ...
