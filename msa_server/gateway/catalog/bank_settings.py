"""How a bank is encoded: the defaults for a checkpoint, and the checks on a user's choices."""

from dataclasses import dataclass, replace
from typing import Any, Self

from msa_core.checkpoint import Architecture
from msa_core.errors import InvalidArgument
from msa_core.proto import api

# Early layers route as well as late ones, and encoding stops at the last router layer.
_ADAPTED_LAYERS = (0, 1, 2, 4)
_ADAPTED_ONLY = ("pooled_kv", "router_layers", "router_heads", "router_head_dim")


def last_cheap_layer(checkpoint: Architecture) -> int:
    """Encoding that stops here is over four times as fast as a whole pass, in all but the shallowest models."""
    return min(checkpoint.depth - 1, max(2, checkpoint.depth // 5))


@dataclass(frozen=True)
class BankSettings:
    passage_tokens: int
    cosine: bool
    pooled_kv: bool
    router_layers: tuple[int, ...]
    # Both 0 with a native checkpoint, whose router has the attention's shape.
    router_heads: int = 0
    router_head_dim: int = 0

    @classmethod
    def defaults(cls, checkpoint: Architecture) -> Self:
        if native := checkpoint.native:
            return cls(min(2048, checkpoint.max_positions // 2), native.cosine, True, native.layers)
        return cls.adapted_defaults(checkpoint)

    @classmethod
    def adapted_defaults(cls, checkpoint: Architecture) -> Self:
        layers = tuple(layer for layer in _ADAPTED_LAYERS if layer <= last_cheap_layer(checkpoint))
        return cls(min(384, checkpoint.max_positions // 2), True, True, layers, 1, checkpoint.hidden_size)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), router_layers=tuple(fields["router_layers"]))

    @property
    def adapted(self) -> bool:
        """True if the bank has a fitted router.

        That includes some banks of native checkpoints: 0.1.0 took those of the type qwen3 for ordinary ones.
        """
        return self.router_heads > 0

    def chunk_tokens(self, checkpoint: Architecture) -> int:
        return checkpoint.ADAPTED_CHUNK_TOKENS if self.adapted else checkpoint.chunk_tokens

    def to_proto(self) -> api.BankSettings:
        return api.BankSettings(**vars(self))

    def overridden_by(self, message: api.BankSettings, checkpoint: Architecture) -> Self:
        given: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
        if message.router_layers:
            given["router_layers"] = tuple(sorted(set(message.router_layers)))
        if message.router_heads not in (0, self.router_heads):
            given.setdefault("router_head_dim", checkpoint.hidden_size // message.router_heads)
        settings = replace(self, **given)
        if self.adapted:
            settings._check_router(checkpoint)
        elif fixed := [name for name in _ADAPTED_ONLY if getattr(settings, name) != getattr(self, name)]:
            raise InvalidArgument(f"{fixed[0]} is for adapted checkpoints, and {checkpoint.name} is native")
        if not 0 <= settings.passage_tokens <= checkpoint.max_positions // 2:
            raise InvalidArgument(f"passage_tokens must be between 0 and {checkpoint.max_positions // 2}")
        return settings

    def _check_router(self, checkpoint: Architecture) -> None:
        heads, head_dim, hidden = self.router_heads, self.router_head_dim, checkpoint.hidden_size
        if not self.cosine:
            raise InvalidArgument("an adapted router always scores by cosine")
        if not 0 <= self.router_layers[0] <= self.router_layers[-1] < checkpoint.depth:
            raise InvalidArgument(f"router layers must be between 0 and {checkpoint.depth - 1}")
        if heads < 1 or head_dim < 1 or heads * head_dim > hidden:
            raise InvalidArgument(f"{heads} router heads of {head_dim} don't fit a hidden size of {hidden}")
