"""A checkpoint's layer for multi-token prediction as its draft, against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from decode_node.speculation.speculator import LookupSpeculator, StepCosts
from msa_core.checkpoint import Checkpoint
from msa_core.errors import Corrupt
from msa_core.models.loader import load_model
from msa_core.settings import NodeSettings
from msa_server.gateway.nodes.requests import Prompt
from tests.reference.test_families import LATENT, fp8
from tests.support.cluster import generate, start_cluster, stats
from tests.support.models import random_model
from tests.support.steps import greedy

SHAPE = LATENT | {"num_nextn_predict_layers": 1, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 16}
# So few tokens are likely that a random layer guesses right now and then.
LIKELY = 3
QUANTISED = ("o_proj.weight", "q_b_proj.weight", "gate_proj.weight", "up_proj.weight", "down_proj.weight")


def with_mtp(folder, change=lambda tensors, config: None):
    """Saved as DeepSeek does: a fourth layer, with a few more parts, that the config doesn't count."""
    model = random_model(folder, "deepseek_v3", SHAPE | {"num_hidden_layers": 4})
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    size = model.config.hidden_size
    parts = {name: 1 + 0.2 * torch.randn(size) for name in ("enorm", "hnorm", "shared_head.norm")}
    parts["eh_proj"] = 0.2 * torch.randn(size, 2 * size)
    tensors |= {f"model.layers.3.{name}.weight": tensor for name, tensor in parts.items()}
    tensors["lm_head.weight"][LIKELY:] *= 0.01
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}
    change(tensors, config)
    for file in folder.glob("model*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint.open(str(folder))


@torch.no_grad()
def reference(folder, tokens):
    """The likeliest token after each, and the guess at the one after that."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3\."]
    ids = torch.tensor([tokens])
    states = model.model(ids[:, :-1]).last_hidden_state
    ahead = MtpModel.from_pretrained(model).forward_layer(
        0, states, torch.arange(1, len(tokens))[None], None, ids[:, 1:]
    )
    return [model.lm_head(each[0]).argmax(-1).tolist() for each in (states, ahead)]


@pytest.fixture
def drafted(monkeypatch):
    """By how many tokens came before it, each guess. Lookup makes none, and none is too dear to check."""
    guesses = {}
    original = LookupSpeculator.drafts

    def noting(self, requests):
        drafts = original(self, requests)
        guesses.update(
            {len(request.tokens): draft[0] for request, draft in zip(requests, drafts, strict=True) if draft}
        )
        return drafts

    monkeypatch.setattr(LookupSpeculator, "drafts", noting)
    monkeypatch.setattr(LookupSpeculator, "_look_up", lambda *_: [])
    monkeypatch.setattr(StepCosts, "least_odds", lambda *_: 0.1)
    return guesses


def as_fp8(tensors, config):
    for name in [name for name in tensors if name.endswith(QUANTISED)]:
        stored, _ = fp8(tensors[name])
        tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in stored.items()}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}


def as_rounded(tensors, config):
    for name in [name for name in tensors if name.endswith(QUANTISED)]:
        _, tensors[name] = fp8(tensors[name])


@pytest.mark.parametrize(
    ("one_engine", "stored"), [(True, as_rounded), (False, as_rounded), (False, as_fp8)], ids=["one", "handoff", "fp8"]
)
async def test_its_guesses_are_those_of_transformers_and_change_no_token(one_engine, stored, drafted, tmp_path):
    with_mtp(tmp_path / "plain", as_rounded)
    checkpoint = with_mtp(tmp_path / "model", stored)
    prompt = torch.randint(590, (70,)).tolist()
    async with start_cluster(tmp_path, checkpoint, one_engine=one_engine, step_tokens=64, grpc=False) as cluster:
        ids, _ = await greedy(cluster.gateway, Prompt(prompt), 60)
        counted = (await stats(cluster.api)).decode
        guesses = dict(drafted)
        again = await generate(cluster.api, token_ids={"ids": prompt}, stopping={"max_tokens": 1})
    following, after_that = reference(tmp_path / "plain", prompt + ids)
    assert ids == following[len(prompt) - 1 :]
    assert len(guesses) > 20 and guesses == {before: after_that[before - 2] for before in guesses}
    assert 0 < counted.accepted_tokens < counted.draft_tokens
    assert again.usage.cached_tokens == 64


def test_a_layer_that_lacks_a_part_is_named(tmp_path):
    checkpoint = with_mtp(tmp_path, lambda tensors, _: tensors.pop("model.layers.3.enorm.weight"))
    with pytest.raises(Corrupt, match="multi-token prediction"):
        load_model(checkpoint, NodeSettings(device="cpu"))
