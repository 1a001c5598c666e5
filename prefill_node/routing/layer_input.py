"""Some tokens as a router layer sees them."""

from functools import cached_property

import numpy
from torch import Tensor

from msa_core.layers.lora import NO_ADAPTER
from msa_core.models.loader import Model
from msa_core.models.packed import project


class LayerInput:
    """Routers differ in what they read of it, so each form is computed only when it is asked for."""

    def __init__(
        self,
        model: Model,
        layer: int,
        hidden: Tensor,
        positions: numpy.ndarray,
        adapter_id: int = NO_ADAPTER,
        kv: Tensor | None = None,
    ) -> None:
        """`kv` is given where the layer has run already."""
        self.layer = layer
        self._model = model
        self._hidden = hidden
        self._positions = positions
        self._adapter_id = adapter_id
        self._kv = kv

    @cached_property
    def normed(self) -> Tensor:
        """[tokens, hidden]: the layer's input, after its norm."""
        return self._model.decoder.input_norm(self.layer, self._hidden)

    @property
    def q(self) -> Tensor:
        """[tokens, heads, head size], rotated."""
        return self._projected[0]

    @property
    def kv(self) -> Tensor:
        """[tokens, 2, KV heads, head size], K rotated."""
        return self._projected[1] if self._kv is None else self._kv

    @cached_property
    def _projected(self) -> tuple[Tensor, Tensor]:
        return project(self._model, self.layer, self._positions, self._adapter_id, self._hidden)
