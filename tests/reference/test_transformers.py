"""With memory off, the served model against transformers."""

import asyncio
import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from msa_core.checkpoint import Architecture, Checkpoint
from msa_core.checkpoint.config import DecoderConfig
from msa_core.kernels.library import kernels
from msa_core.kernels.quantization import round_rows
from msa_core.layers.linear import RoundedLinear
from msa_core.models import packed
from msa_core.models.loader import load_model
from msa_core.proto import api
from msa_core.runtime.pages import Arena
from msa_core.settings import NodeSettings
from msa_server.gateway.nodes.requests import Prompt
from msa_server.gateway.text.tokenizer import Tokenizer
from msa_server.prose import prose
from tests.support import tiny
from tests.support.cluster import generate, start_cluster
from tests.support.models import random_model
from tests.support.steps import greedy

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": False}),
    "llama-tied-no-groups": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("qwen2", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "tie_word_embeddings": False}),
    "qwen3": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    "qwen3-biases": ("qwen3", {"head_dim": 16, "attention_bias": True}),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ARCHITECTURES)
async def test_logits_match_at_every_step(name, device, tmp_path):
    model = random_model(tmp_path / "model", *ARCHITECTURES[name])
    checkpoint = Checkpoint.open(str(tmp_path / "model"))
    assert len(checkpoint.weight_files) > 1
    prompts = [torch.randint(590, (length,)).tolist() for length in (1, 16, 37, 700)]
    async with start_cluster(tmp_path, checkpoint, device=device, kv_tokens=4096) as cluster:
        results = await asyncio.gather(*(greedy(cluster.gateway, Prompt(p), 20) for p in prompts))
    for prompt, (ids, logits) in zip(prompts, results, strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        assert_close(logits, expected, **tiny.TOLERANCE)


@pytest.mark.parametrize("name", ["llama-biases", "qwen3-biases", "smollm3", "mistral"])
async def test_int8_weights_give_the_logits_of_the_rounded_model(name, build, tmp_path):
    family, overrides = ARCHITECTURES.get(name, (name, {}))
    # One head size that the attention kernel takes, and one that it doesn't.
    model = random_model(tmp_path / "model", family, overrides | {"head_dim": 24 if family == "llama" else 32})
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = torch.mul(*round_rows(module.weight.data))
    checkpoint, prompts = Checkpoint.open(str(tmp_path / "model")), [[7], torch.randint(590, (210,)).tolist()]
    async with start_cluster(tmp_path, checkpoint, grpc=False, weights="int8", kv_tokens=4096) as cluster:
        results = await asyncio.gather(*(greedy(cluster.gateway, Prompt(p), 20) for p in prompts))
    for prompt, (ids, logits) in zip(prompts, results, strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        assert_close(logits, expected, atol=3e-3 if build else 1e-3, rtol=0)  # The kernel rounds inputs to 16 bits.


@pytest.mark.skipif(not kernels(), reason="only the kernels have int4")
@pytest.mark.parametrize("family", ["llama", "mistral"], ids=["tuned", "general"])
async def test_int4_weights_give_the_logits_of_the_rounded_model(family, tmp_path):
    """The head keeps 8 bits, and so does the MLP with the most outlying weight."""
    model = random_model(tmp_path / "model", family, {"num_hidden_layers": 8, "head_dim": 32})
    model.model.layers[5].mlp.down_proj.weight.data[3, 7] = 4
    model.save_pretrained(tmp_path / "model", max_shard_size="100KB")
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            bits = 8 if name.startswith(("lm_head", "model.layers.5.mlp")) else 4
            rounded = RoundedLinear(kernels(), Arena(), bits, module.weight.data, None)
            module.weight.data = rounded(torch.eye(module.in_features)).T
    checkpoint, prompt = Checkpoint.open(str(tmp_path / "model")), torch.randint(590, (110,)).tolist()
    async with start_cluster(tmp_path, checkpoint, grpc=False, weights="int4", kv_tokens=4096) as cluster:
        ids, logits = await greedy(cluster.gateway, Prompt(prompt), 20)
    with torch.no_grad():
        assert_close(logits, model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1], atol=3e-3, rtol=0)


@pytest.mark.long
def test_int8_weights_keep_a_pretrained_models_perplexity(smol):
    def perplexity(weights):
        model = load_model(smol, NodeSettings(device="cpu", dtype="float32", weights=weights))
        hidden = packed.embed(model, ids)
        for layer in range(smol.depth):
            [hidden] = packed.run_layer(model, layer, [len(ids)], False, hidden)
        return torch.nn.functional.cross_entropy(
            model.decoder.logits(model.decoder.final_norm(hidden[:-1])), torch.tensor(ids[1:])
        ).exp()

    ids = Tokenizer(smol).ids(prose())[:384]
    assert 1e-5 < abs(perplexity("int8") / perplexity("full") - 1) < 0.02


async def test_greedy_text_matches_for_a_pretrained_model(smol, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol.folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(smol.folder, dtype=torch.float32)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompts = [tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True), "def fibonacci(n):"]
    async with start_cluster(tmp_path, smol, dtype="float32") as cluster:
        stopping = api.Stopping(max_tokens=32)
        completions = await asyncio.gather(
            *(generate(cluster.api, text=prompt, parse_control_tokens=True, stopping=stopping) for prompt in prompts)
        )
    for prompt, completion in zip(prompts, completions, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs.input_ids.shape[1] :]
        assert completion.text == tokenizer.decode(output, skip_special_tokens=True) != ""


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"num_key_value_heads": None, "rope_scaling": None, "rope_theta": 5e5, "rms_norm_eps": 1e-5},
        {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True},
        {"rope_parameters": LLAMA3_ROPE, "rope_theta": 7.0},
        {"rope_scaling": {k: v for k, v in LLAMA3_ROPE.items() if k != "rope_theta"}, "rope_theta": 5e5},
        {"use_sliding_window": True, "max_window_layers": 3},
    ],
)
def test_a_config_is_read_with_transformers_defaults(family, given):
    fields = {"vocab_size": 608, "num_hidden_layers": 3, "max_position_embeddings": 1024, "hidden_size": 256} | given
    ours = DecoderConfig.of(Architecture({"model_type": family} | fields, "model"))
    theirs = transformers.AutoConfig.for_model(family, **copy.deepcopy(fields))
    assert (ours.mlp_size, ours.heads, ours.kv_heads) == (
        theirs.intermediate_size,
        theirs.num_attention_heads,
        theirs.num_key_value_heads,
    )
    assert ours.head_dim == getattr(theirs, "head_dim", 256 // ours.heads)
    assert (ours.norm_eps, ours.tied_embeddings, ours.rope) == (
        theirs.rms_norm_eps,
        theirs.tie_word_embeddings,
        theirs.rope_parameters,
    )


@pytest.mark.parametrize(("family", "one_engine"), [("llama", False), ("mistral", True)])
async def test_a_prompts_hidden_states_match(family, one_engine, tmp_path):
    model = random_model(tmp_path / "model", family, {})
    checkpoint, asked = Checkpoint.open(str(tmp_path / "model")), {"prompt_hidden_states": True}
    async with start_cluster(tmp_path, checkpoint, one_engine=one_engine, step_tokens=16, kv_tokens=512) as cluster:
        for ids in (list(range(length)) for length in (1, 16, 17, 50, 50)):
            completion = await generate(cluster.api, token_ids={"ids": ids}, decoding=asked, stopping={"max_tokens": 0})
            tokens = completion.prompt.tokens
            with torch.no_grad():
                expected = model.model(torch.tensor([ids])).last_hidden_state[0]
            assert [token.id for token in tokens] == ids
            assert_close(torch.tensor([list(token.hidden_state) for token in tokens]), expected, **tiny.TOLERANCE)
