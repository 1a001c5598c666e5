"""Loads a checkpoint as transformers' modules, with our own linear layers in place of torch's."""

from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_layers import MtpModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.quantizers.auto import AutoHfQuantizer

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.families import VISION_TYPES
from msa_core.errors import Corrupt, Unsupported, describe
from msa_core.layers.weights import HEAD, Weights

# Latent attention reads this one's weights, and doesn't call it.
_NEVER_CALLED = "kv_b_proj"


def load_modules(checkpoint: Checkpoint, weights: Weights, attention: str) -> tuple[Any, Any]:
    """The model, and its multi-token prediction or None. `attention` names a registered attention function."""
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    sees = config.model_type in VISION_TYPES
    kind: Any = (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if sees else MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]
    if not kind._can_set_attn_implementation():
        raise Unsupported(f"{checkpoint.name} ({config.model_type}) attends outside transformers' attention interface")
    try:
        model, loaded = kind.from_pretrained(
            checkpoint.folder,
            # Rounding starts from the stored numbers, which take half the memory.
            dtype="auto" if weights.bits else weights.dtype,
            attn_implementation={"text_config": attention, "vision_config": "sdpa"} if sees else attention,
            use_safetensors=True,
            output_loading_info=True,
            **_widening(checkpoint),
        )
    except ImportError as error:
        raise Unsupported(f"{checkpoint.name} needs the `quantised` extra: {describe(error)}") from None
    except (RuntimeError, SafetensorError) as error:
        raise Corrupt(f"the weights of {checkpoint.name} don't fit its config: {describe(error)}") from None
    if missing := loaded["missing_keys"]:  # Transformers would fill them at random.
        raise Corrupt(f"the weights of {checkpoint.name} lack {min(missing)}")

    mtp = _load_mtp(checkpoint, model) if checkpoint.has_mtp else None
    return _prepared(model, weights), mtp and _prepared(mtp, weights)


def _load_mtp(checkpoint: Checkpoint, model: Any) -> Any:
    """Its first layer for multi-token prediction, without the embeddings and the head that it shares."""
    # Transformers finds the layer by these patterns, and knows its number only for the published sizes.
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*patterns, rf"model\.layers\.{checkpoint.depth}\."}
    model.config.get_text_config().num_mtp_layers = 1
    if widening := _widening(checkpoint):  # It would otherwise load the layer's FP8 without its scales.
        quantizer: Any = AutoHfQuantizer.from_config(widening["quantization_config"], pre_quantized=True)
        model._weight_conversions = quantizer.update_weight_conversions(get_model_conversion_mapping(model), model)
    try:
        mtp: Any = MtpModel.from_pretrained(model)
    except (RuntimeError, SafetensorError) as error:
        raise Corrupt(f"{checkpoint.name} has a broken layer for multi-token prediction: {describe(error)}") from None
    mtp.embed_tokens = mtp.shared_head = None
    return mtp


def _prepared(model: Any, weights: Weights) -> Any:
    model.eval().requires_grad_(False)
    for name in [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]:
        if type(linear := model.get_submodule(name)) is nn.Linear and not name.endswith(_NEVER_CALLED):
            model.set_submodule(
                name, _Linear(HEAD if linear is model.get_output_embeddings() else name, linear, weights)
            )
    return model.to(weights.device, weights.dtype) if weights.bits else model.to(weights.device)


def _widening(checkpoint: Checkpoint) -> dict[str, Any]:
    """The options that make quantised weights ordinary ones."""
    match (checkpoint.config.get("quantization_config") or {}).get("quant_method"):
        case "fp8":
            return {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
        case "compressed-tensors":
            return {"quantization_config": transformers.CompressedTensorsConfig(run_compressed=False)}
    return {}


class _Linear(nn.Module):
    def __init__(self, name: str, linear: nn.Linear, weights: Weights) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias.to(weights.device, weights.dtype)
        self._product = weights.linear_of(name, linear.weight.detach(), bias)
        # Some families ask it for its dtype.
        self.weight = torch.empty(0, dtype=weights.dtype, device=weights.device)

    def forward(self, x: Tensor) -> Tensor:
        product = self._product(x.reshape(-1, x.shape[-1]))
        return product.view(*x.shape[:-1], product.shape[-1])
