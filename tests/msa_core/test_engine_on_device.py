"""What only an engine on a GPU does: graphs, steps that overlap, running out of memory, and a device that fails."""

import asyncio
import contextlib

import pytest
import torch
from torch.testing import assert_close

from decode_node.speculation.speculator import StepCosts
from msa_core.engine.model_runner import ModelRunner
from msa_core.errors import Exhausted, Unavailable
from msa_core.proto import api
from msa_core.settings import NodeSettings
from msa_server.gateway.settings import GatewaySettings
from msa_server.launcher.layout import Layout, catalog_file
from msa_server.launcher.local import local_cluster
from tests import stand_in
from tests.support import tiny
from tests.support.cluster import ask, bank_status, eventually, generate, put, record_batches, start_cluster, stats
from tests.support.models import random_adapter, tiny_backbone
from tests.support.reference import assert_logits_of

pytestmark = pytest.mark.gpu

SMALL = {"grpc": False, "one_engine": True, "kv_tokens": 4096, "max_num_seqs": 16}
TOKENS = {"max_tokens": 14, "ignore_eos": True}
WARM = {"temperature": 0.9, "seed": 5}
MODES = [
    {},
    {"sampling": WARM | {"top_k": 40, "top_p": 0.9, "min_p": 0.01}},
    {"sampling": {"presence_penalty": 2, "frequency_penalty": 1, "repetition_penalty": 1.5, "logit_bias": {40: 3}}},
    {"decoding": {"choices": 2, "logprobs": 2, "prompt_logprobs": 1}, "sampling": WARM},
    {"decoding": {"adapter": "tuned"}},
    {"stopping": {"max_tokens": 14, "min_tokens": 9}},
]
# These make a step wait for the one before.
WAITING_MODES = [{"decoding": {"beams": 3}}, {"decoding": {"regex": "[a-z]{9}"}, "stopping": {"max_tokens": 14}}]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    pytest.importorskip("peft")
    random_adapter(tiny_backbone(), folder := tmp_path_factory.mktemp("tuned"))
    return f"tuned={folder}"


async def complete_all(cluster, modes):
    requests = [{"text": tiny.CORPUS[3] * 2, "stopping": TOKENS, "decoding": {"logits": True}} | mode for mode in modes]
    completions = await asyncio.gather(*(generate(cluster.api, **request) for request in requests))
    choices = [choice for completion in completions for choice in completion.choices]
    numbers = [[token.logprob, *token.logits] for choice in choices for token in choice.tokens]
    return [list(choice.token_ids) for choice in choices], [torch.tensor(row) for row in numbers]


@pytest.mark.parametrize("settings", [{"speculation": False}, {}, {"cuda_graphs": False}], ids=str)
async def test_every_mode_gives_what_it_gives_on_a_cpu(settings, adapters, tmp_path, monkeypatch):
    monkeypatch.setattr(StepCosts, "least_odds", lambda *_: 0.01)
    results = {}
    for device in ("cpu", "cuda"):
        async with start_cluster(tmp_path, device=device, adapters=adapters, **SMALL | settings) as cluster:
            batches = record_batches(monkeypatch)
            results[device] = [await complete_all(cluster, modes) for modes in (MODES, WAITING_MODES)]
            assert bool(cluster.decode[0].engine.core.runner.graphs) == (
                device == "cuda" and "cuda_graphs" not in settings
            )
    assert_close(results["cuda"], results["cpu"], **tiny.TOLERANCE)
    assert any(run.draft for _, _, runs in batches for run in runs) == settings.get("speculation", True)


async def test_a_step_is_launched_before_the_last_ones_tokens_are_read(tmp_path, monkeypatch):
    fed, forward = [], ModelRunner.forward
    async with start_cluster(tmp_path, device="cuda", speculation=False, **SMALL) as cluster:
        monkeypatch.setattr(ModelRunner, "forward", lambda *a: fed.append(a[1]) or forward(*a))
        whole = await generate(cluster.api, text="Once", stopping=TOKENS)
        assert len(fed) == 14 and all(step.graphed and step.edges.token_ids[0] >= 608 for step in fed[1:])

        stop = whole.token_ids[5]
        cut = await generate(cluster.api, text="Once", stopping=TOKENS | {"stop_token_ids": [stop]})
        assert cut.token_ids == whole.token_ids[: list(whole.token_ids).index(stop)]


async def test_a_cancel_under_a_step_in_flight_harms_no_one_who_takes_its_place(tmp_path):
    endless = api.GenerateRequest(text=tiny.CORPUS[0], stopping={"max_tokens": 3000, "ignore_eos": True})
    async with start_cluster(tmp_path, device="cuda", **SMALL | {"max_num_seqs": 1}) as cluster:
        expected = await generate(cluster.api, text="Once", stopping=TOKENS)
        async with contextlib.aclosing(cluster.api.generate(endless)) as events:
            await anext(events)
            heir = asyncio.create_task(generate(cluster.api, text="Once", stopping=TOKENS))
            await eventually(lambda: cluster.decode[0].engine.core.scheduler.waiting)
        assert (await heir).token_ids == expected.token_ids


@pytest.mark.stand_in
@pytest.mark.parametrize("one_engine", [True, False])
async def test_a_step_that_runs_out_of_memory_sheds_one_request_and_changes_no_answer(one_engine, tmp_path):
    request = {"text": "Once", "stopping": {"max_tokens": 40, "ignore_eos": True}}
    async with start_cluster(tmp_path, device="cuda", **SMALL | {"one_engine": one_engine}) as cluster:
        expected = await generate(cluster.api, **request)
        calls = asyncio.gather(*(generate(cluster.api, **request) for _ in range(4)))
        engine = cluster.decode[0].engine
        await eventually(lambda: sum(each.generated > 2 for each in engine.core.scheduler.admitted) == 4)
        await engine.call(lambda: stand_in.inject_out_of_memory(at_least=4 * 608 * 4))  # The logits.
        completions = await calls
        assert [each.token_ids for each in completions] == [expected.token_ids] * 4
        assert sum(each.usage.moves for each in completions) == (await stats(cluster.api)).decode.requests_shed == 1


@pytest.mark.stand_in
async def test_a_full_device_refuses_prompts_loses_no_document_and_serves_again_when_there_is_room(tmp_path):
    case = tiny.CASES[0]
    async with start_cluster(tmp_path, device="cuda", corpus=tiny.CORPUS[:20], **SMALL) as cluster:
        stand_in.set_memory_limit(torch.cuda.memory_allocated() + 4096)
        with pytest.raises(Exhausted, match="out of memory"):
            await ask(cluster.api, case["question"])
        await put(cluster.api, dict(enumerate(tiny.CORPUS[20:], 20)), background=True)

        async def stuck():
            return "too little free memory" in (await bank_status(cluster.api)).problem

        await eventually(stuck)
        stand_in.reset()
        await put(cluster.api, tiny.CORPUS)
        assert not (await bank_status(cluster.api)).failed_passages
        await assert_logits_of(cluster.gateway, [case])


@pytest.mark.stand_in
@pytest.mark.parametrize("work", ["answer", "encode"])
async def test_a_node_whose_device_has_failed_says_so_and_ends(work, tmp_path):
    stored, settings = (
        GatewaySettings(catalog_file(tmp_path), 1),
        NodeSettings(device="cuda", kv_tokens=1024, max_num_seqs=4),
    )
    async with local_cluster(tiny.checkpoint(), tmp_path, stored, settings, Layout()) as gateway:
        stand_in.inject_fatal_error()
        if work == "encode":
            await put(gateway, ["text"], background=True)
        else:
            with pytest.raises(Unavailable, match="illegal memory access"):
                await generate(gateway, text="Once")
        with pytest.raises(Unavailable, match=r"device cuda:0 has failed.*illegal memory access"):
            await gateway.nodes_failure()
        status = await gateway.status(api.StatusRequest())
        assert [node.role for node in status.nodes if node.healthy] == ["gateway"] and not status.ready
        assert not any(bank.failed_passages for bank in (await gateway.list_banks(api.ListBanksRequest())).banks)
