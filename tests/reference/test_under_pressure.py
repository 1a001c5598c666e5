"""The reference's transcripts and every step's logits, whatever the scheduler and the caches do."""

import itertools

import pytest
import torch

from msa_core.proto import api, node
from msa_core.sampling.params import Sampling, Stopping
from msa_server.gateway.nodes.requests import Prompt
from msa_server.gateway.nodes.wire import prompt_message
from tests.support import oracle, tiny
from tests.support.cluster import ask, delete, put, start_cluster, stats
from tests.support.reference import ROUNDS, assert_every_steps_logits, assert_logits_of, each
from tests.support.steps import greedy, memory_prompt, stepping

SMALL = {"kv_tokens": 448, "block_size": 4, "kv_watermark": 0}


async def assert_unchanged(cluster, at_once=True, cases=tiny.CASES):
    answers = await each([ask(cluster.api, case["question"]) for case in cases], at_once)
    assert [answer.transcript for answer in answers] == [case["transcript"] for case in cases]
    await assert_logits_of(cluster.gateway, cases, at_once)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("settings", "forced"),
    [
        (SMALL | {"swap_tokens": 120, "one_engine": True}, "recomputes"),
        (SMALL | {"swap_tokens": 10_000}, "swaps"),
        (SMALL | {"swap_tokens": 0}, "recomputes"),
        pytest.param(
            SMALL | {"swap_tokens": 0, "prefix_cache": False, "scheduling": "prefill-first"},
            "recomputes",
            marks=pytest.mark.long,
        ),
        pytest.param({"step_tokens": 8}, "chunked_steps", marks=pytest.mark.long),
        pytest.param(
            SMALL | {"step_tokens": 8, "swap_tokens": 120, "scheduling": "priority"},
            "requests_delayed",
            marks=pytest.mark.long,
        ),
    ],
    ids=["one-engine", "swap", "recompute", "recompute-uncached", "budget-of-8", "all-at-once"],
)
async def test_preemption_and_chunking_change_nothing(settings, forced, device, tmp_path):
    async with start_cluster(tmp_path, shards=2, corpus=tiny.CORPUS, device=device, grpc=False, **settings) as cluster:
        await assert_unchanged(cluster)
        seen = await stats(cluster.api)
        assert getattr(seen.decode, forced) > 0 and (seen.prefill.chunked_steps > 0) == ("step_tokens" in settings)
        assert bool(seen.prefill.cache_bytes) == bool(seen.decode.cache_bytes) == settings.get("prefix_cache", True)


async def test_every_mix_of_warm_and_cold_caches_changes_nothing(tmp_path):
    cases = tiny.CASES[11:14:2]
    async with start_cluster(tmp_path, corpus=tiny.CORPUS, block_size=4, grpc=False) as cluster:
        await assert_unchanged(cluster, cases=cases)
        for cold in itertools.product([False, True], repeat=2):
            for index, r, golden in (entry for entry in ROUNDS if tiny.CASES[entry[0]] in cases):
                for service in itertools.compress([*cluster.prefill, *cluster.decode], cold):
                    await service.evict(node.EvictRequest())
                before = await stats(cluster.api)
                await assert_every_steps_logits(cluster.gateway, index, r, golden)
                after = await stats(cluster.api)
                hits = [
                    getattr(after, role).prefix_cache_hits > getattr(before, role).prefix_cache_hits
                    for role in ("prefill", "decode")
                ]
                assert hits == [not own for own in cold]
            await assert_unchanged(cluster, at_once=False, cases=cases)


@pytest.mark.parametrize("length", [47, 48, 49])
@pytest.mark.parametrize("memory", ["none", "given"])
async def test_a_wholly_cached_prompt_gives_the_same_logits(loaded, memory, length):
    token_ids, chosen = (tiny.CASES[13]["rounds"][1]["input_ids"] * 2)[length : 2 * length], {2: [22, 3], 3: [8]}
    prompt = Prompt(token_ids)
    if memory == "given":
        selections = {"layers": {layer: {"numbers": numbers} for layer, numbers in chosen.items()}}
        golden = {"input_ids": token_ids[3:], "routing_query_indices": [0]}
        prompt = await memory_prompt(loaded.gateway, golden, selections=selections)
    await loaded.api.reset_cache(api.ResetCacheRequest())
    cold, before = await greedy(loaded.gateway, prompt, 20), await stats(loaded.api)
    warm, after = await greedy(loaded.gateway, prompt, 20), await stats(loaded.api)
    torch.testing.assert_close(warm, cold, **tiny.TOLERANCE)
    assert after.prefill.prefix_cache_hits - before.prefill.prefix_cache_hits == (length - 1) // 16 * 16 * 4
    slot_bytes = 2 * 2 * 32 * 4
    chunks = (await prompt_message(prompt)).memory.max_chunks
    assert 0 < after.decode.handoff_bytes - before.decode.handoff_bytes <= (16 * 4 + chunks * 2) * slot_bytes


@pytest.mark.parametrize("one_engine", [False, True])
@pytest.mark.parametrize(
    ("other", "reused_layers"),
    [({2: [3, 22], 3: [8]}, 4), ({2: [22, 3], 3: [9]}, 2), ({2: [22, 4], 3: [8]}, 2), (None, 2), ("another bank", 0)],
)
async def test_requests_whose_selections_differ_reuse_only_the_lower_layers(other, reused_layers, one_engine, tmp_path):
    golden, chosen = tiny.CASES[0]["rounds"][0], {2: [22, 3], 3: [8]}

    async def begin(selections, bank=""):
        routing = {"selections": {"layers": {n: {"numbers": s} for n, s in selections.items()}}} if selections else {}
        return stepping(cluster.gateway, await memory_prompt(cluster.gateway, golden, bank, **routing), 4)

    async with start_cluster(tmp_path, corpus=tiny.CORPUS, block_size=4, grpc=False, one_engine=one_engine) as cluster:
        await put(cluster.api, tiny.CORPUS, "twin")
        second_start = await (begin(chosen, "twin") if other == "another bank" else begin(other))
        async with await begin(chosen), second_start as second:
            ids, logits = await second.take(4)
            tables = [set(each.blocks.token_blocks) for each in cluster.decode[0].engine.core.scheduler.admitted]
            assert bool(set.intersection(*tables)) == (reused_layers == 4)
        assert second.prefilled.cached_slots == (len(golden["input_ids"]) + 2) // 4 * 4 * reused_layers
    selections = {layer: [hit.number for hit in hits] for layer, hits in second.prefilled.selections.items()}
    expected = oracle.logits(golden["input_ids"] + ids, golden["first_position"], selections)
    torch.testing.assert_close(logits, expected[len(golden["input_ids"]) - 1 : -1], **tiny.TOLERANCE)


async def test_a_recompute_replays_the_selections_and_the_seed_though_the_bank_has_changed(tmp_path, monkeypatch):
    async def sampled(preempt):
        async with stepping(cluster.gateway, prompt, 12, Sampling(temperature=2, seed=5)) as generation:
            before, _ = await generation.take(12)
            if preempt:
                await delete(
                    cluster.api, *{str(h.number) for hits in generation.prefilled.selections.values() for h in hits}
                )
                monkeypatch.setattr(cluster.memory[0], "score", None)
                scheduler = cluster.decode[0].engine.core.scheduler
                await cluster.decode[0].engine.call(lambda: scheduler._preempt(scheduler.admitted[0]))
            await generation.rewind(9, [5, 6], Stopping(8))
            return before, *await generation.take(8)

    async with start_cluster(tmp_path, corpus=tiny.CORPUS, grpc=False, swap_tokens=0, prefix_cache=False) as cluster:
        prompt = await memory_prompt(cluster.gateway, tiny.CASES[0]["rounds"][0])
        torch.testing.assert_close(await sampled(False), await sampled(True), **tiny.TOLERANCE)
        assert (await stats(cluster.api)).decode.recomputes == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_int8_kv_is_smaller_in_the_pool_and_on_the_wire_and_close_in_logits(device, tmp_path):
    golden, results = tiny.CASES[13]["rounds"][1], {}
    for dtype in ("auto", "int8"):
        async with start_cluster(
            tmp_path, corpus=tiny.CORPUS, kv_dtype=dtype, device=device, grpc=False, **SMALL
        ) as cluster:
            _, logits = await greedy(cluster.gateway, await memory_prompt(cluster.gateway, golden), 4)
            results[dtype] = logits, (await stats(cluster.api)).decode
            for case in tiny.CASES[::4] if dtype == "int8" else ():
                assert (await ask(cluster.api, case["question"])).transcript == case["transcript"]
    (exact, wide), (rounded, narrow) = results.values()
    assert 1e-4 < (rounded - exact).abs().max() < 0.02 * exact.abs().max()
    assert (
        narrow.handoff_bytes / wide.handoff_bytes == narrow.cache_capacity_bytes / wide.cache_capacity_bytes == 36 / 128
    )
