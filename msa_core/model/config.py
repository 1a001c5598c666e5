"""The shape of a decoder, read through transformers' config classes for their defaults."""

from dataclasses import dataclass
from typing import Any, Self

from msa_core.checkpoint import Checkpoint
from msa_core.errors import InvalidArgument, Unsupported, describe

_ROPE_TYPES = ("default", "llama3")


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
    def of(cls, checkpoint: Checkpoint) -> Self:
        from transformers import AutoConfig  # Slow to import, and a memory node needs none of it.

        fields = {key: value for key, value in checkpoint.config.items() if key != "msa_config"}
        family = fields.pop("model_type").replace("msa", "qwen3")
        # MSA checkpoints save `false` here, which transformers rejects.
        fields["sliding_window"] = fields.get("sliding_window") or None
        try:
            config = AutoConfig.for_model(family, **fields)
        except Exception as error:  # Its validators raise many kinds.
            raise InvalidArgument(f"the config.json of {checkpoint.name}: {describe(error)}") from None

        rope = dict(config.rope_parameters)
        unsupported = {
            f"hidden_act {config.hidden_act!r}": config.hidden_act != "silu",
            f"rope_type {rope['rope_type']!r}": rope["rope_type"] not in _ROPE_TYPES,
            "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
            "rope_interleaved": fields.get("rope_interleaved"),
            "sliding_window attention": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
        }
        if names := [name for name, present in unsupported.items() if present]:
            raise Unsupported(f"{checkpoint.name} uses {' and '.join(names)}, which isn't supported")
        return cls(
            depth=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            vocabulary=config.vocab_size,
            norm_eps=config.rms_norm_eps,
            qk_norm=family == "qwen3",
            tied_embeddings=config.tie_word_embeddings,
            rope=rope,
            stored_dtype=str(fields.get("dtype") or fields.get("torch_dtype") or "float32"),
        )

    @property
    def slot_shape(self) -> tuple[int, int, int]:
        """One token's, or one chunk's, K and V at one layer."""
        return (2, self.kv_heads, self.head_dim)
