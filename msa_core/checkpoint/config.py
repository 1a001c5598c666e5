"""The shape of a decoder, as transformers' config classes would read it.

Importing those takes 2.3 s once torch is loaded, which every command and node would pay at its start.
"""

from dataclasses import dataclass
from typing import Any, Self

from msa_core.checkpoint import Architecture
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
}
_COMMON_DEFAULTS = {"num_attention_heads": 32, "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000.0}


@dataclass(frozen=True)
class DecoderConfig:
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

    @classmethod
    def of(cls, checkpoint: Architecture) -> Self:
        family = checkpoint.config["model_type"].replace("msa", "qwen3")
        fields = _COMMON_DEFAULTS | _DEFAULTS[family] | checkpoint.config
        try:
            rope, heads = _rope(fields), _positive(fields, "num_attention_heads")
            unsupported = {
                f"hidden_act {fields['hidden_act']!r}": fields["hidden_act"] != "silu",
                f"rope_type {rope['rope_type']!r}": rope["rope_type"] not in _ROPE_TYPES,
                "partial_rotary_factor": (rope | fields).get("partial_rotary_factor") not in (None, 1),
                "rope_interleaved": fields.get("rope_interleaved"),
                "sliding_window attention": family != "llama" and _slides(fields),
            }
            if names := [name for name, present in unsupported.items() if present]:
                raise Unsupported(f"{checkpoint.name} uses {' and '.join(names)}, which isn't supported")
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
                stored_dtype=str(fields.get("dtype") or fields.get("torch_dtype") or "float32"),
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
