"""Random checkpoints and adapters, as transformers and PEFT make them."""

import copy
import shutil

import torch
import transformers

from tests.support import tiny


def random_model(folder, family, overrides):
    torch.manual_seed(0)
    shape = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 6, "num_key_value_heads": 2}
    shape |= {"vocab_size": 608, "num_hidden_layers": 3, "max_position_embeddings": 1024, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **shape | overrides)
    # Only eager attention caps its scores.
    return randomised(folder, transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval())


def randomised(folder, model):
    # Norms start at one and biases at zero, where a forgotten one wouldn't show.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "norm" in name else 0, 0.2)
    model.save_pretrained(folder, max_shard_size="100KB")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny.MODEL / name, folder)
    return model


def tiny_backbone():
    """The tiny checkpoint without its routers."""
    config = transformers.Qwen3Config.from_dict(
        tiny.checkpoint().config | {"model_type": "qwen3", "sliding_window": None}
    )
    return transformers.Qwen3ForCausalLM.from_pretrained(tiny.MODEL, config=config).eval()


def random_adapter(model, folder, seed=0, spread=0.1, **settings):
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:  # B starts at zero.
            parameter.data.normal_(0, spread)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted
