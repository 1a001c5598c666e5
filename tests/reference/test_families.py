"""Each family, with small random weights, against transformers."""

import asyncio
import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.config import DecoderConfig
from msa_core.errors import Unsupported
from msa_core.models.loader import load_model
from msa_core.settings import NodeSettings
from msa_server.gateway.nodes.requests import Prompt
from tests.support import tiny
from tests.support.cluster import ask, start_cluster, stats
from tests.support.models import random_model, randomised
from tests.support.steps import greedy

WINDOW = {"sliding_window": 24}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 16.0, "original_max_position_embeddings": 64}
LATENT = EXPERTS | {
    "num_key_value_heads": 6,
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 24,
    "q_lora_rank": 20,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
FAMILIES = {
    "mistral": ("mistral", WINDOW),
    "gemma2": ("gemma2", WINDOW | {"head_dim": 32, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", WINDOW | {"head_dim": 32, "sliding_window_pattern": 2}),
    "phi": ("phi", {}),
    "phi3": ("phi3", WINDOW),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"num_experts": 4, "head_dim": 16}),
    "deepseek-v3": ("deepseek_v3", LATENT),
    "llama-yarn": ("llama", {"rope_parameters": YARN}),
    "qwen2-window": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
}
UNNAMED = ["mixtral", "granite", "olmo2", "cohere", "starcoder2", "stablelm", "glm4", "gemma", "gpt_neox", "gpt2"]
# Room for the longest prompt, and not for all of them as they grow.
CRAMPED = {"kv_tokens": 136, "block_size": 4, "kv_watermark": 0, "step_tokens": 32}


async def assert_logits_match(model, cluster):
    prompts = [torch.randint(590, (length,)).tolist() for length in (1, 5, 9, 16, 37, 50, 90)]
    results = await asyncio.gather(*(greedy(cluster.gateway, Prompt(prompt), 40) for prompt in prompts))
    for prompt, (ids, logits) in zip(prompts, results, strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        assert_close(logits, expected, **tiny.TOLERANCE)


@pytest.mark.parametrize(
    ("settings", "forced"),
    [({"one_engine": True, "swap_tokens": 0, "grpc": False}, "recomputes"), ({"swap_tokens": 10_000}, "swaps")],
    ids=["one-engine", "handoff"],
)
@pytest.mark.parametrize("name", FAMILIES)
async def test_logits_match_in_a_mixed_batch_after_preemption_and_past_the_window(name, settings, forced, tmp_path):
    model = random_model(tmp_path / "model", *FAMILIES[name])
    checkpoint = Checkpoint.open(str(tmp_path / "model"))
    assert (DecoderConfig.of(checkpoint).general is None) == (name == "smollm3")
    async with start_cluster(tmp_path, checkpoint, **CRAMPED, **settings) as cluster:
        await assert_logits_match(model, cluster)
        assert getattr((await stats(cluster.api)).decode, forced) > 0


@pytest.mark.parametrize("family", UNNAMED)
async def test_a_family_that_our_code_never_names_matches_too(family, tmp_path):
    model = random_model(tmp_path / "model", family, {"num_key_value_heads": 6})
    async with start_cluster(tmp_path, Checkpoint.open(str(tmp_path / "model")), grpc=False, **CRAMPED) as cluster:
        await assert_logits_match(model, cluster)


def test_a_slot_of_latent_attention_holds_only_the_latent(tmp_path):
    random_model(tmp_path / "model", "deepseek_v3", LATENT)
    shape = DecoderConfig.of(Checkpoint.open(str(tmp_path / "model"))).slot_shape
    assert torch.Size(shape).numel() == LATENT["kv_lora_rank"] + LATENT["qk_rope_head_dim"]


async def test_the_text_of_a_model_that_also_sees_matches(tmp_path):
    text = random_model(tmp_path / "text", *FAMILIES["gemma3"]).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    model = randomised(tmp_path / "model", transformers.AutoModelForCausalLM.from_config(config).eval())
    async with start_cluster(tmp_path, Checkpoint.open(str(tmp_path / "model")), grpc=False, **CRAMPED) as cluster:
        await assert_logits_match(model, cluster)


async def test_a_model_on_the_general_path_gets_memory(tmp_path):
    random_model(tmp_path / "model", *FAMILIES["mistral"])
    checkpoint = Checkpoint.open(str(tmp_path / "model"))
    async with start_cluster(tmp_path, checkpoint, corpus=tiny.CORPUS, grpc=False) as cluster:
        answer = await ask(cluster.api, tiny.CORPUS[27], routing={"top_k": 2}, stopping={"max_tokens": 4})
    assert answer.citations[0].number == 27


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("mamba", {}, "recurrent layers"),
        ("falcon_h1", {"mamba_d_ssm": 32, "mamba_n_heads": 4}, "recurrent layers"),
        ("bloom", {}, "outside transformers' attention interface"),
        ("bert", {}, "attention in both directions"),
        ("doge", {}, "attention mask of its own"),
        ("gpt_oss", {"num_local_experts": 4}, "attention sinks"),
    ],
)
def test_what_cannot_work_is_refused_by_name_at_start_up(family, overrides, cause, tmp_path):
    random_model(tmp_path / "model", family, overrides)
    with pytest.raises(Unsupported, match=cause):
        load_model(Checkpoint.open(str(tmp_path / "model")), NodeSettings(device="cpu"))


def fp8(weight):
    """What is stored, and the weight that it stands for."""
    blocks = weight.unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    rounded = (blocks / scales).to(torch.float8_e4m3fn)
    stored = {"weight": rounded.view(weight.shape), "weight_scale_inv": scales[:, 0, :, 0].contiguous()}
    return stored, (rounded.float() * scales).view(weight.shape)


def int8(weight):
    scales = weight.abs().amax(1, keepdim=True) / 127
    rounded = (weight / scales).round().to(torch.int8)
    return {"weight": rounded, "weight_scale": scales}, rounded * scales


ROWS = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}}
COMPRESSED = {"format": "int-quantized", "quantization_status": "compressed", "config_groups": {"rows": ROWS}}


@pytest.mark.parametrize(
    ("quantise", "described"),
    [
        (fp8, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}),
        (int8, {"quant_method": "compressed-tensors", "ignore": ["lm_head"]} | COMPRESSED),
    ],
)
async def test_quantised_weights_give_the_logits_of_the_rounded_model(quantise, described, tmp_path):
    folder = tmp_path / "model"
    model = random_model(folder, "llama", {})
    tensors = dict(model.state_dict())
    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            stored, module.weight.data = quantise(module.weight.data)
            tensors |= {f"{name}.{part}": tensor for part, tensor in stored.items()}
    for file in folder.glob("model*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": described}
    (folder / "config.json").write_text(json.dumps(config))
    async with start_cluster(tmp_path, Checkpoint.open(str(folder)), grpc=False, **CRAMPED) as cluster:
        await assert_logits_match(model, cluster)


@pytest.mark.long
async def test_a_pretrained_model_with_learned_positions_matches(tmp_path):
    checkpoint = Checkpoint.open("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder)
    async with start_cluster(tmp_path, checkpoint, dtype="float32", kv_tokens=1024) as cluster:
        await assert_logits_match(model, cluster)
