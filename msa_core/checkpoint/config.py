"""The shape of a decoder, as transformers' config classes would read it.

Importing those takes 2.3 s once torch is loaded, which only the general path pays.
"""

from dataclasses import dataclass
from typing import Any, Self

from msa_core.checkpoint import Architecture, families
from msa_core.checkpoint.architecture import TUNED_TYPES
from msa_core.errors import InvalidArgument, Unsupported

# By type, the numbers that it needs.
_ROPE_TYPES = {
    "default": ("rope_theta",),
    "llama3": ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_QWEN = {"intermediate_size": 22016, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"intermediate_size": 11008},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "smollm3": {
        "intermediate_size": 11008,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
        "sliding_window": None,
        "max_window_layers": 0,
    },
}
_COMMON_DEFAULTS = {"num_attention_heads": 32, "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000.0}


@dataclass(frozen=True)
class GeneralAttention:
    # For each layer, the latest tokens that it attends to, or 0 for all.
    windows: tuple[int, ...]
    # Scores are squeezed to within so much of zero. 0 leaves them.
    softcap: float
    # A slot holds the two halves of one latent, which all heads read as both key and value.
    is_latent: bool


@dataclass(frozen=True)
class DecoderConfig:
    # The layers that have KV. A layer for multi-token prediction is the last.
    depth: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    norm_eps: float
    qk_norm: bool
    tied_embeddings: bool
    rope: dict[str, Any]
    stored_dtype: str
    # The layers whose queries and keys have no rotation.
    unrotated: frozenset[int] = frozenset()
    # Set on the general path, which runs transformers' own modules.
    general: GeneralAttention | None = None

    @classmethod
    def of(cls, checkpoint: Architecture) -> Self:
        try:
            untuned = _untuned_features(checkpoint.config)
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"the config.json of {checkpoint.name} has a bad value: {error}") from None
        if untuned and checkpoint.native:
            raise Unsupported(f"{checkpoint.name} uses {' and '.join(untuned)}, which a native checkpoint can't")
        return cls._general(checkpoint) if untuned else cls._tuned(checkpoint)

    @classmethod
    def _general(cls, checkpoint: Architecture) -> Self:
        text = families.text_config(checkpoint.config, checkpoint.name)

        def field(*names: str, default: Any = 0) -> Any:
            """The first of them that is set."""
            return next(filter(None, (getattr(text, name, None) for name in names)), default)

        heads = text.num_attention_heads
        latent = field("kv_lora_rank") and text.kv_lora_rank + text.qk_rope_head_dim
        experts = field("n_routed_experts", "num_experts", "num_local_experts", default=1)
        windows = families.windows_of(text)
        if checkpoint.has_mtp:
            windows += families.windows_of(text.get_mtp_config())[:1]
        return cls(
            depth=checkpoint.kv_layers,
            hidden_size=checkpoint.hidden_size,
            mlp_size=experts * field("moe_intermediate_size", "intermediate_size", default=3 * text.hidden_size),
            heads=heads,
            kv_heads=1 if latent else field("num_key_value_heads", "num_kv_heads", default=heads),
            head_dim=latent // 2 or field("head_dim", default=text.hidden_size // heads),
            vocabulary=checkpoint.vocabulary,
            norm_eps=0.0,
            qk_norm=False,
            tied_embeddings=bool(field("tie_word_embeddings")),
            rope={},
            stored_dtype=_stored_dtype(checkpoint.config),
            general=GeneralAttention(windows, field("attn_logit_softcapping"), bool(latent)),
        )

    @classmethod
    def _tuned(cls, checkpoint: Architecture) -> Self:
        family, fields = _family_and_fields(checkpoint.config)
        try:
            rope, heads = _rope(fields), _positive(fields, "num_attention_heads")
            for name in _ROPE_TYPES[rope["rope_type"]]:
                _positive(rope, name, whole=False)
            return cls(
                depth=checkpoint.depth,
                hidden_size=checkpoint.hidden_size,
                mlp_size=_positive(fields, "intermediate_size"),
                heads=heads,
                kv_heads=_positive(fields, "num_key_value_heads", heads),
                head_dim=_positive(fields, "head_dim", checkpoint.hidden_size // heads),
                vocabulary=checkpoint.vocabulary,
                norm_eps=_positive(fields, "rms_norm_eps", whole=False),
                qk_norm=family == "qwen3",
                tied_embeddings=bool(fields.get("tie_word_embeddings")),
                rope=rope,
                stored_dtype=_stored_dtype(fields),
                unrotated=_unrotated(fields) if family == "smollm3" else frozenset(),
            )
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"the config.json of {checkpoint.name} has a bad value: {error}") from None

    @property
    def parameters(self) -> int:
        """Without routers, and without norms and biases, which are a thousandth."""
        layer = self.hidden_size * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_size)
        return self.depth * layer + self.vocabulary * self.hidden_size * (1 if self.tied_embeddings else 2)

    @property
    def slot_shape(self) -> tuple[int, int, int]:
        """One token's, or one chunk's, K and V at one layer."""
        return (2, self.kv_heads, self.head_dim)


def _family_and_fields(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    family = config["model_type"].replace("msa", "qwen3")
    return family, _COMMON_DEFAULTS | _DEFAULTS[family] | config


def _untuned_features(config: dict[str, Any]) -> list[str]:
    """What the tuned path lacks."""
    if config["model_type"] not in TUNED_TYPES:
        return [config["model_type"]]
    family, fields = _family_and_fields(config)
    rope = _rope(fields)
    features = {
        f"hidden_act {fields['hidden_act']!r}": fields["hidden_act"] != "silu",
        f"rope_type {rope['rope_type']!r}": rope["rope_type"] not in _ROPE_TYPES,
        "partial_rotary_factor": (rope | fields).get("partial_rotary_factor") not in (None, 1),
        "sliding_window attention": family != "llama" and _slides(fields),
        "quantised weights": fields.get("quantization_config"),
    }
    if fields.get("rope_interleaved"):
        raise Unsupported("rope_interleaved isn't supported, here or by transformers")
    return [name for name, present in features.items() if present]


def _stored_dtype(fields: dict[str, Any]) -> str:
    return str(fields.get("dtype") or fields.get("torch_dtype") or "float32")


def _unrotated(fields: dict[str, Any]) -> frozenset[int]:
    """In `no_rope_layers`, it is 0 that marks them."""
    layers = range(fields["num_hidden_layers"])
    rotates = fields.get("no_rope_layers") or [(index + 1) % fields["no_rope_layer_interval"] for index in layers]
    return frozenset(index for index in layers if not rotates[index])


def _rope(fields: dict[str, Any]) -> dict[str, Any]:
    """Older files have `rope_scaling`, with `type`, and `rope_theta` beside it."""
    given = dict(fields.get("rope_scaling") or fields.get("rope_parameters") or {})
    rope = {"rope_theta": fields["rope_theta"], "rope_type": given.get("type", "default")} | given
    if rope["rope_type"] == "llama3":
        rope.setdefault("original_max_position_embeddings", fields["max_position_embeddings"])
    return rope


def _slides(fields: dict[str, Any]) -> bool:
    if (kinds := fields.get("layer_types")) is not None:
        return "sliding_attention" in kinds
    windowed = fields.get("use_sliding_window") and fields["sliding_window"]
    return bool(windowed and fields["max_window_layers"] < fields["num_hidden_layers"])


def _positive(fields: dict[str, Any], name: str, default: int | None = None, whole: bool = True) -> Any:
    value: Any = default if fields.get(name) is None else fields[name]
    if type(value) not in ((int,) if whole else (int, float)) or not value > 0:
        raise ValueError(f"{name} is {value!r}")
    return value
