"""What transformers makes of a config.json, for the models that run through its own modules.

Importing its configs takes seconds, so the families of the tuned path never come here unless they must.
"""

from typing import Any

from msa_core.errors import InvalidArgument, Unsupported, describe

# The family whose images we take.
VISION_TYPES = ("idefics3", "smolvlm")
_RECURRENT = frozenset(["linear_attention", "hybrid"])
_LAYER_TYPES = ("full_attention", "sliding_attention")


def text_config(config: dict[str, Any], name: str) -> Any:
    """That of the language model, with its defaults filled in. Raises if it is no decoder of attention layers."""
    from transformers import AutoConfig, PreTrainedConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VISION_TYPES):
        raise Unsupported(
            f"{name} has the architecture {model_type!r}, which isn't a language model that transformers knows; "
            "no code from a checkpoint is run"
        )
    try:
        whole = AutoConfig.for_model(**PreTrainedConfig._decode_special_floats(config))
    except Exception as error:  # Its checks raise errors of several libraries.
        raise InvalidArgument(f"the config.json of {name} has a bad value: {describe(error)}") from None
    text = whole.get_text_config(decoder=True)
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    lacking = {
        "an encoder beside its decoder": whole.is_encoder_decoder,
        "recurrent layers": _RECURRENT.intersection(kinds) or not getattr(text, "num_attention_heads", None),
        **{f"layers of the kind {kind!r}": kind not in _LAYER_TYPES for kind in kinds},
    }
    if causes := [cause for cause, present in lacking.items() if present]:
        raise Unsupported(f"{name} ({model_type}) has {' and '.join(causes)}, which can't be served")
    return text


def context_of(text: Any) -> int:
    """LongRoPE turns all of a sequence anew once that passes its first context, which no cache of keys can follow."""
    rope = getattr(text, "rope_parameters", None) or {}
    is_long = rope.get("rope_type") == "longrope"
    return int(rope["original_max_position_embeddings"] if is_long else text.max_position_embeddings)


def windows_of(text: Any) -> tuple[int, ...]:
    """For each layer, the latest tokens that it attends to, or 0 for all."""
    window = getattr(text, "sliding_window", None) or 0
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
