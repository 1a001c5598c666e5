"""What a checkpoint's config.json tells every role about its model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from msa_core.checkpoint import families
from msa_core.errors import InvalidArgument, TooLong, Unsupported, quoted
from msa_core.routing import Reductions

# These can run on the tuned path, and are read without transformers.
TUNED_TYPES = ("msa", "qwen3", "qwen2", "llama", "smollm3")
_SHAPE = ("num_hidden_layers", "hidden_size", "vocab_size")
# Transformers widens these as it loads them.
_QUANTISATIONS = ("fp8", "compressed-tensors")


@dataclass(frozen=True)
class NativeRouting:
    """The `msa_config` of a native checkpoint."""

    layers: tuple[int, ...]
    top_k: int
    chunk_tokens: int
    reductions: Reductions
    decoupled: bool
    cosine: bool

    @classmethod
    def parse(cls, settings: dict[str, Any], depth: int) -> Self:
        for key, supported in (("decouple_pooling_mode", "mean"), ("rewrite_position", True)):
            if settings.get(key, supported) != supported:
                raise Unsupported(f"msa_config.{key} = {settings[key]!r} isn't supported")
        spec = str(settings["router_layer_idx"])
        layers = range(depth) if spec == "all" else sorted({int(part) for part in spec.split(",")})
        if not 0 <= layers[0] <= layers[-1] < depth:
            raise InvalidArgument(f"msa_config.router_layer_idx {quoted(spec)} is outside {depth} layers")
        return cls(
            layers=tuple(layers),
            top_k=int(settings.get("doc_top_k") or settings.get("top_k_docs") or 16),
            chunk_tokens=int(settings["pooling_kernel_size"]),
            reductions=Reductions(*(settings[f"{axis}_reduce_method"] for axis in ("head", "query", "chunk"))),
            decoupled=bool(settings.get("decouple_router")),
            cosine=settings.get("aux_loss_method") == "INFONCE",
        )


class Architecture:
    """What a config.json tells, of a model that we serve."""

    # An adapted bank pools nothing. Its shards are balanced, and its encoding is paced, by runs of so many tokens.
    ADAPTED_CHUNK_TOKENS = 64

    def __init__(self, config: dict[str, Any], name: str) -> None:
        self.name = name
        self.config = config
        try:
            shape = _shape_of(config, name)
            self.depth, self.hidden_size, self.vocabulary = (int(shape[key]) for key in _SHAPE)
            self.max_positions = int(shape["max_position_embeddings"])
            self.native = NativeRouting.parse(self.config["msa_config"], self.depth) if _is_native(config) else None
        except KeyError as error:
            raise InvalidArgument(f"the config.json of {name} lacks {error}") from None
        except (AttributeError, TypeError, ValueError) as error:
            raise InvalidArgument(f"the config.json of {name} has a bad value: {error}") from None
        # Of a new bank.
        self.chunk_tokens = self.native.chunk_tokens if self.native else self.ADAPTED_CHUNK_TOKENS

    @property
    def has_mtp(self) -> bool:
        """True if the weights have a layer for multi-token prediction. A config may name one that they lack."""
        return False

    @property
    def kv_layers(self) -> int:
        return self.depth + self.has_mtp

    def require_tokens(self, token_ids: Sequence[int]) -> None:
        """One bad id would fail a whole batch, and on CUDA the whole process."""
        if not token_ids:
            raise InvalidArgument("the prompt is empty")
        if min(token_ids) < 0 or max(token_ids) >= self.vocabulary:
            raise InvalidArgument(f"token ids must be between 0 and {self.vocabulary - 1}")

    def require_positions(self, count: int) -> None:
        if count > self.max_positions:
            raise TooLong(
                f"the prompt is too long: it takes {count} tokens, and the model's limit is {self.max_positions}"
            )


def _shape_of(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Raises if the model can't be served."""
    if (given := config.get("quantization_config")) and given.get("quant_method") not in _QUANTISATIONS:
        raise Unsupported(
            f"{name} has a quantization_config of the kind {given.get('quant_method')!r}; "
            f"those that can be read are {' and '.join(_QUANTISATIONS)}"
        )
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if config.get("model_type") in TUNED_TYPES and "longrope" not in rope.values():
        return config
    text = families.text_config(config, name)
    return {key: getattr(text, key) for key in _SHAPE} | {"max_position_embeddings": families.context_of(text)}


def _is_native(config: dict[str, Any]) -> bool:
    """MSA's model is Qwen3 with routers, so a checkpoint of it may be saved under either type."""
    return config["model_type"] == "msa" or (config["model_type"] == "qwen3" and bool(config.get("msa_config")))
