"""LoRA adapters, against PEFT."""

import asyncio
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.config import DecoderConfig
from msa_core.errors import MsaError, NotFound
from msa_core.kernels.quantization import round_rows
from msa_core.layers.adapter import Adapter, open_adapters
from msa_core.proto import api
from tests.support import tiny
from tests.support.cluster import ask, break_streams, generate, put, record_batches, start_cluster
from tests.support.models import random_adapter, random_model, tiny_backbone
from tests.support.web import http_client, serving_http

KINDS = {
    "all": {},
    "some": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [0, 2], "use_rslora": True},
    "mixed": {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.mlp.down_proj": 20, "q_proj": 1}},
}
CONFIG = DecoderConfig.of(tiny.checkpoint())


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """For the tiny checkpoint."""
    random_adapter(tiny_backbone(), folder := tmp_path_factory.mktemp("tuned"), spread=0.02)
    return folder


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-3),
        ({"weights": "int8"}, 4e-3),
        pytest.param({"grpc": True, "spans": ({"tp": 2}, {"tp": 3})}, 1e-3, marks=pytest.mark.long),
    ],
    ids=["full", "int8", "ranks"],
)
async def test_adapters_mixed_in_one_batch_match_and_share_no_cache(settings, tolerance, tmp_path, monkeypatch):
    shape = {"head_dim": 32, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 3}
    model = random_model(tmp_path / "model", "llama", shape)
    for module in model.modules() if "weights" in settings else ():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = torch.mul(*round_rows(module.weight.data))
    models = {name: random_adapter(model, tmp_path / name, i, **KINDS[name]) for i, name in enumerate(KINDS)} | {
        "": model
    }
    prompt, batches = torch.randint(590, (70,)).tolist(), record_batches(monkeypatch)

    async def check(name):
        request = {"token_ids": {"ids": prompt}, "stopping": {"max_tokens": 30, "ignore_eos": True}}
        [choice] = (await generate(cluster.api, decoding={"adapter": name, "logits": True}, **request)).choices
        return name, choice

    adapters = ",".join(f"{name}={tmp_path / name}" for name in KINDS)
    checkpoint = Checkpoint.open(str(tmp_path / "model"))
    async with start_cluster(
        tmp_path, checkpoint, adapters=adapters, kv_tokens=4096, **{"grpc": False} | settings
    ) as cluster:
        results = [*await asyncio.gather(*map(check, models)), *await asyncio.gather(*map(check, models))]
    for name, choice in results:
        with torch.no_grad():
            expected = models[name](torch.tensor([prompt + list(choice.token_ids)])).logits[0, 69:-1]
        assert_close(torch.tensor([list(token.logits) for token in choice.tokens]), expected, atol=tolerance, rtol=0)
    mixes = [len({run.sequence.prompt.adapter_id for run in runs}) for role, _, runs in batches if role == "decode"]
    assert max(mixes) == len({tuple(choice.token_ids) for _, choice in results}) == len(models)


async def test_with_memory_an_adapter_changes_the_question_and_not_the_bank(tuned, tmp_path, monkeypatch):
    async def asked(**decoding):
        answer = await ask(cluster.api, case["question"], decoding=decoding, stopping={"max_tokens": 70})
        return answer.transcript, [hit.score for hit in answer.rounds[0].selections[0].hits], answer.usage.moves

    case, small = tiny.CASES[12], {"kv_tokens": 400, "block_size": 4, "swap_tokens": 0}
    async with start_cluster(tmp_path, grpc=False, decode=2, adapters=f"tuned={tuned}", **small) as cluster:
        await put(cluster.api, tiny.CORPUS)
        own, base = await asked(adapter="tuned"), await asked()
        assert base[0] == case["transcript"] and own[1] != pytest.approx(base[1], abs=1e-3)
        break_streams(monkeypatch, cluster, 30)
        crowd = await asyncio.gather(*(asked(adapter="tuned" * (i % 2)) for i in range(12)))
        assert max(moves for *_, moves in crowd) == 1
        for (transcript, scores, _), expected in zip(crowd, [base, own] * 6, strict=True):
            assert transcript == expected[0] and scores == pytest.approx(expected[1], abs=1e-3)

        assert (await cluster.api.status(api.StatusRequest())).adapters == ["tuned"]
        with pytest.raises(NotFound, match=r"'other'.*share tuned"):
            await asked(adapter="other")
        async with serving_http(cluster.gateway) as server, http_client(server) as http:
            assert [card["id"] for card in (await http.get("/v1/models")).json()["data"][:2]] == [
                str(tiny.MODEL),
                "tuned",
            ]
            bodies = [{"model": name, "prompt": "Once", "logprobs": 1} for name in ("tuned", "default")]
            with_it, without = [(await http.post("/v1/completions", json=body)).json() for body in bodies]
        assert with_it["model"] == "tuned" and with_it["choices"] != without["choices"]


def test_the_digest_follows_the_content_and_not_the_name(tuned, tmp_path):
    shutil.copytree(tuned, copy := tmp_path / "copy")
    assert Adapter(copy, CONFIG).digest == Adapter(tuned, CONFIG).digest
    settings = json.loads((copy / "adapter_config.json").read_text())
    (copy / "adapter_config.json").write_text(json.dumps(settings | {"lora_alpha": 7}))
    assert Adapter(copy, CONFIG).digest != Adapter(tuned, CONFIG).digest


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "tensors", "named"),
    [
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"use_dora": True}, {}, "use_dora"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa"),
        ({"lora_alpha": "much"}, {}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(2, 2)}, "lm_head"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(4, 65)}, "doesn't fit"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(())}, "doesn't fit"),
        ({}, {f"{Q}.lora_B.weight": torch.full((128, 4), torch.nan)}, "finite"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused_by_name(tuned, settings, tensors, named, tmp_path):
    (tmp_path / "adapter_config.json").write_text(
        json.dumps(json.loads((tuned / "adapter_config.json").read_text()) | settings)
    )
    save_file(load_file(tuned / "adapter_model.safetensors") | tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(MsaError, match=named):
        Adapter(tmp_path, CONFIG)


@pytest.mark.parametrize("given", ["{}", "=x", "a b={}", "a={},a={}", "default={}", "a={}/nowhere"])
def test_a_bad_list_of_adapters_is_refused(tuned, given):
    with pytest.raises(MsaError, match=r"NAME=FOLDER|isn't a LoRA adapter"):
        open_adapters(given.replace("{}", str(tuned)), CONFIG)
