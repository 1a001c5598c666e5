"""The whole path against the reference implementation's outputs, in each way of running it."""

import asyncio

import pytest
import torch
from torch.testing import assert_close

from memory_node.storage.segment import map_segment
from msa_core.proto import api
from msa_core.routing import selections_of
from msa_core.settings import NodeSettings
from msa_server.gateway.nodes.requests import Urgency
from msa_server.gateway.settings import GatewaySettings
from msa_server.launcher.layout import Layout, catalog_file
from msa_server.launcher.local import local_cluster
from tests.support import oracle, tiny
from tests.support.cluster import ask, put, start_cluster
from tests.support.reference import ROUNDS, assert_every_steps_logits, each
from tests.support.segments import segments
from tests.support.steps import greedy, memory_prompt, stepping

LAYOUTS = [
    pytest.param((Layout(), 1, "cpu"), id="embedded"),
    pytest.param((Layout(embedded=False), 1, "cpu"), id="processes-1-shard", marks=pytest.mark.long),
    pytest.param((Layout(embedded=False), 3, "cpu"), id="processes-3-shards", marks=pytest.mark.long),
    pytest.param((Layout(), 1, "cuda"), id="cuda-embedded", marks=pytest.mark.gpu),
    pytest.param((Layout(embedded=False), 3, "cuda"), id="cuda-processes-3-shards", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=LAYOUTS)
async def gateway(request, tmp_path_factory):
    (layout, shards, device), data = request.param, tmp_path_factory.mktemp("data")
    settings = NodeSettings(device=device, kv_tokens=32768)
    stored = GatewaySettings(catalog_file(data), shards)
    async with local_cluster(tiny.checkpoint(), data, stored, settings, layout) as gateway:
        await put(gateway, tiny.CORPUS)
        yield gateway


def assert_selects(selections, golden_routing):
    assert set(map(str, selections)) == set(golden_routing)
    for layer, hits in selections.items():
        expected = golden_routing[str(layer)]
        scores = dict(zip(expected["doc_ids"], expected["scores"], strict=True))
        assert dict(hits) == pytest.approx(scores, abs=1e-3)


def assert_answers(answer, case):
    assert answer.transcript == case["transcript"]
    assert answer.text == (case["answer"] if case["has_answer_marker"] else "")
    assert answer.finish_reason == (
        api.FINISH_REASON_STOP if case["has_answer_marker"] else api.FINISH_REASON_NO_ANSWER
    )
    known = [number for number in dict.fromkeys(case["generated_ids_in_order"]) if number < len(tiny.CORPUS)]
    assert [citation.number for citation in answer.citations] == known
    assert len(answer.rounds) == case["num_rounds"]


async def assert_scores(gateway, prompt, tensors, name):
    selections = await gateway.models.current.nodes.route(prompt, len(tiny.CORPUS), Urgency())
    assert list(selections) == [2, 3]
    for layer, hits in selections.items():
        scores = torch.tensor([hit.score for hit in sorted(hits)])
        assert_close(scores, tensors[f"{name}.layer{layer}.doc_scores"], **tiny.TOLERANCE)


@pytest.mark.parametrize("at_once", [False, True])
async def test_transcripts_answers_citations_and_selections_match(gateway, at_once):
    answers = await each([ask(gateway, case["question"]) for case in tiny.CASES], at_once)
    assert len(answers) == 24
    for answer, case in zip(answers, tiny.CASES, strict=True):
        assert_answers(answer, case)
        assert [(c.id, c.text) for c in answer.citations] == [
            (str(c.number), tiny.CORPUS[c.number]) for c in answer.citations
        ]
        for routed, golden in zip(answer.rounds, case["rounds"], strict=True):
            assert_selects(selections_of(routed), golden["routing"])
    assert sum(node.kv_blocks_in_use for node in (await gateway.status(api.StatusRequest())).nodes) == 0


@pytest.mark.parametrize("at_once", [False, True])
async def test_every_passages_score_matches(gateway, at_once):
    async def check(index, r, golden):
        await assert_scores(gateway, await memory_prompt(gateway, golden), tiny.tensors("interleave"), f"q{index}.r{r}")

    await each([check(*entry) for entry in ROUNDS], at_once)


@pytest.mark.parametrize("at_once", [False, True])
async def test_logits_at_every_decode_step_match_a_pass_without_cache(gateway, at_once):
    await each([assert_every_steps_logits(gateway, *entry) for entry in ROUNDS], at_once)


async def test_another_numbering_gives_the_references_other_transcripts(gateway):
    await put(gateway, tiny.CORPUS[::-1], bank="reversed")
    cases = tiny.golden("reversed_corpus")["cases"]
    # Both banks at once: neither may see the other's passages.
    answers = await asyncio.gather(
        *(ask(gateway, case["question"], bank="reversed") for case in cases),
        *(ask(gateway, case["question"]) for case in tiny.CASES),
    )
    for answer, case in zip(answers, cases + tiny.CASES, strict=True):
        assert_answers(answer, case)


@pytest.mark.parametrize(
    ("shards", "grpc"),
    [(1, False), pytest.param(1, True, marks=pytest.mark.long), (3, True)],
    ids=["embedded", "1-shard", "3-shards"],
)
@pytest.mark.parametrize("variant", tiny.golden("variants")["variants"], ids=lambda v: f"v{v['variant']}")
async def test_config_variants_match(variant, shards, grpc, tmp_path):
    checkpoint = tiny.variant(tmp_path / "model", variant["msa_config_overrides"])
    async with start_cluster(tmp_path, checkpoint, shards=shards, grpc=grpc, corpus=tiny.CORPUS) as cluster:
        for at_once in (False, True):
            await each([check_variant(cluster.gateway, variant, case) for case in variant["cases"]], at_once)


async def test_requests_with_their_own_routing_settings_match_in_one_batch(loaded):
    checks = []
    for variant in tiny.golden("variants")["variants"]:
        overrides = variant["msa_config_overrides"]
        if "aux_loss_method" not in overrides and "decouple_router" not in overrides:
            methods = {key.split("_")[0]: f"REDUCE_{v.upper()}" for key, v in overrides.items() if "reduce" in key}
            routing = {"top_k": overrides.get("doc_top_k"), "reductions": api.Reductions(**methods)}
            checks += [check_variant(loaded.gateway, variant, case, **routing) for case in variant["cases"]]
    assert len(checks) == 14 * 6
    await asyncio.gather(*checks)


async def test_a_banks_cosine_setting_scores_as_an_infonce_checkpoint_does(tmp_path):
    [variant] = [
        v for v in tiny.golden("variants")["variants"] if v["msa_config_overrides"] == {"aux_loss_method": "INFONCE"}
    ]
    async with start_cluster(tmp_path, grpc=False) as cluster:
        await put(cluster.api, tiny.CORPUS, cosine=True)
        await asyncio.gather(*(check_variant(cluster.gateway, variant, case) for case in variant["cases"]))


async def check_variant(gateway, variant, case, **routing):
    name, tensors = f"v{variant['variant']}.q{case['index']}", tiny.tensors("variants")
    prompt = await memory_prompt(gateway, tiny.CASES[case["index"]]["rounds"][0], **routing)
    assert prompt.first_position == case["first_position"]
    await assert_scores(gateway, prompt, tensors, name)
    async with stepping(gateway, prompt, 1) as generation:
        ids, logits = await generation.take(1)
    assert_selects(generation.prefilled.selections, case["routing"])
    assert ids == [case["next_token"]]
    assert_close(logits[0], tensors[f"{name}.logits"], **tiny.TOLERANCE)


async def test_given_selections_are_attended_to_layer_by_layer(loaded):
    golden, chosen = tiny.CASES[0]["rounds"][0], {2: [39, 3, 22, 33, 8], 3: [11]}
    selections = api.Selections(numbers=chosen[2], layers={3: api.Numbers(numbers=chosen[3])})
    ids, logits = await greedy(loaded.gateway, await memory_prompt(loaded.gateway, golden, selections=selections), 8)
    expected = oracle.logits(golden["input_ids"] + ids, golden["first_position"], chosen)
    assert_close(logits, expected[len(golden["input_ids"]) - 1 : -1], **tiny.TOLERANCE)


@pytest.mark.parametrize("shards", [1, 3])
async def test_the_pooled_states_on_the_shards_match(shards, tmp_path):
    async with start_cluster(tmp_path, shards=shards) as cluster:
        await put(cluster.api, tiny.CORPUS)
    expected, seen = tiny.tensors("memory"), []
    for segment in (segment for segment in map(map_segment, segments(tmp_path)) if segment.additions):
        numbers = [addition.number for addition in segment.additions]
        rows = torch.cat([(expected["chunk_doc_id"] == number).nonzero().flatten() for number in numbers])
        for index, layer in enumerate(segment.layers):
            stored = {"router_k": segment.keys[index], "k": segment.kv[index, :, 0], "v": segment.kv[index, :, 1]}
            for kind, tensor in stored.items():
                assert_close(tensor, expected[f"layer{layer}.{kind}"][rows], **tiny.TOLERANCE)
        seen += numbers
    assert sorted(seen) == list(range(40))
