"""Policies, reuse between rounds, sessions and the choice of node, as a caller sees them."""

import asyncio
import contextlib
import time

import pytest

from msa_core.engine import sizing
from msa_core.errors import InvalidArgument
from msa_core.models.llama import LlamaLayer
from msa_core.proto import api
from tests.support import tiny
from tests.support.cluster import ask, eventually, generate, put, record_batches, start_cluster, stats
from tests.support.reference import assert_logits_of
from tests.support.transports import prefill_request

THREE_HOPS = tiny.CASES[13]
ONE = {"max_tokens": 1, "ignore_eos": True}


async def cached(client, first, length=100, **fields):
    """The tokens that were cached of a prompt that opens with `first`."""
    ids = [first, *range(5, 4 + length)]
    return (await generate(client, token_ids={"ids": ids}, stopping=ONE, **fields)).usage.cached_tokens


async def test_a_later_round_computes_only_its_new_tokens_in_the_lower_layers(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, corpus=tiny.CORPUS, grpc=False) as cluster:
        batches = record_batches(monkeypatch)
        answer, seen = await ask(cluster.api, THREE_HOPS["question"]), await stats(cluster.api)
        lengths = [3 + len(golden["input_ids"]) for golden in THREE_HOPS["rounds"]]
        starts = [0, *(length // 16 * 16 for length in lengths[:-1])]
        rows = [(run.start, run.start + run.count) for _, layers, runs in batches for run in runs if layers == range(2)]
        assert rows == list(zip(starts, lengths, strict=True)) and answer.usage.cached_tokens == sum(starts) // 2
        assert seen.prefill.prefix_cache_hit_rate == sum(starts) / sum(lengths)
        assert seen.decode.prefix_cache_hits >= 2 * sum(starts) and seen.prefill.pooled_cache_hits

        monkeypatch.setattr(cluster.memory[0], "fetch", None)
        assert (await ask(cluster.api, THREE_HOPS["question"])).transcript == THREE_HOPS["transcript"]
        await assert_logits_of(cluster.gateway, [THREE_HOPS], at_once=False)
        await cluster.api.reset_cache(api.ResetCacheRequest())
        seen = await stats(cluster.api)
        assert seen.prefill.cache_bytes == seen.decode.cache_bytes == 0


@pytest.mark.parametrize(
    ("policy", "order"),
    [
        ("fcfs", ["long", "begun", "short"]),
        ("prefill-first", ["long", "short", "begun"]),
        ("priority", ["short", "long", "begun"]),
    ],
)
async def test_the_policy_orders_prompts_and_may_pause_a_long_one(policy, order, tmp_path):
    async with start_cluster(tmp_path, grpc=False, step_tokens=8, scheduling=policy) as cluster:
        prefill, done = cluster.prefill[0], []

        async def run(name, tokens, **urgency):
            request = prefill_request(cluster, {"token_ids": tokens}, urgency=urgency)
            assert [message async for message in prefill.prefill(request)][-1].HasField("token")
            done.append(name)

        long = asyncio.create_task(run("long", [5] * 1600))
        await eventually(lambda: prefill.engine.core.counters.steps)
        await asyncio.gather(
            long, run("begun", [6] * 80, begun=True), run("short", [7] * 80, priority=-(policy == "priority"))
        )
        assert done == order and (await stats(cluster.api)).prefill.overtakes == (policy == "priority")


@pytest.mark.parametrize(("policy", "pauses"), [("fcfs", False), ("prefill-first", True)])
async def test_in_one_engine_answers_go_on_during_a_prompts_steps_unless_prefill_is_first(
    policy, pauses, tmp_path, monkeypatch
):
    endless = api.GenerateRequest(text="Once", stopping=api.Stopping(max_tokens=30_000, ignore_eos=True))
    async with (
        start_cluster(tmp_path, grpc=False, one_engine=True, step_tokens=8, scheduling=policy) as cluster,
        contextlib.aclosing(cluster.api.generate(endless)) as running,
    ):
        await anext(running)
        batches = record_batches(monkeypatch)
        await cached(cluster.api, 5, 400)
        prompt_steps = [runs for _, _, runs in batches if any(run.count > 1 for run in runs)]
        assert len(prompt_steps) >= 50 and (sum(len(runs) == 2 for runs in prompt_steps) < 20) == pauses


async def test_a_question_is_prefilled_in_the_middle_of_a_pack_of_passages(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, grpc=False) as cluster:
        sizes, finish = [], LlamaLayer.finish

        def slow(layer, hidden, *rest):
            sizes.append(len(hidden))
            time.sleep(0.3 if len(hidden) > 20 else 0)
            return finish(layer, hidden, *rest)

        monkeypatch.setattr(LlamaLayer, "finish", slow)
        loading = asyncio.create_task(put(cluster.api, [tiny.CORPUS[22]]))
        await eventually(lambda: sizes)
        await cached(cluster.api, 5, 7)
        await loading
        assert sizes[0] == sizes[-1] > 20 and 7 in sizes and (await stats(cluster.api)).prefill.encoding_yields


async def test_a_session_is_evicted_last_until_it_expires_or_is_evicted(tmp_path):
    async def flood():
        for first in range(20, 30):
            await cached(cluster.api, first)

    async def decode_hits(first):
        before = (await stats(cluster.api)).decode.prefix_cache_hits
        return await cached(cluster.api, first), ((await stats(cluster.api)).decode.prefix_cache_hits - before) // 4

    async def sessions():
        seen = await stats(cluster.api)
        return seen.prefill.sessions, seen.decode.sessions

    async with start_cluster(tmp_path, grpc=False, kv_tokens=512) as cluster:
        await cached(cluster.api, 1, session={"id": "kept"})
        await cached(cluster.api, 2, session={"id": "brief", "ttl_seconds": 0.01})
        await cached(cluster.api, 3)
        await asyncio.sleep(0.02)
        await flood()
        assert [await decode_hits(first) for first in (1, 2, 3)] == [(96, 96), (0, 0), (0, 0)]
        assert await sessions() == (1, 1) and cluster.blocks_in_use == 0

        evictions = [await cluster.api.evict_session(api.EvictSessionRequest(id=id)) for id in ("kept", "brief")]
        assert [eviction.found for eviction in evictions] == [True, False] and await sessions() == (0, 0)
        assert [await decode_hits(first) for first in (1, 3)] == [(0, 0), (96, 96)]

        for first in range(30, 40):  # Sessions never keep a request out.
            await cached(cluster.api, first, session={"id": str(first)})
        assert await cached(cluster.api, 4, 500) == 0


async def test_the_gateway_prefers_the_nodes_that_hold_a_prefix_until_they_are_busy(tmp_path):
    async with (
        start_cluster(tmp_path, grpc=False, prefill=3, decode=3) as cluster,
        contextlib.AsyncExitStack() as stack,
    ):
        assert [await cached(cluster.api, first) for first in [1, 2, 3] * 4] == [0] * 3 + [96] * 9
        seen = await stats(cluster.api)
        assert seen.decode.prefix_cache_hits == 9 * 96 * 4 and seen.affinity_hits == 18

        request = api.GenerateRequest(
            token_ids={"ids": [1, *range(5, 104)]}, stopping={"max_tokens": 9000, "ignore_eos": True}
        )
        counts = []
        for _ in range(3):
            await anext(await stack.enter_async_context(contextlib.aclosing(cluster.api.generate(request))))
            counts.append(sorted(len(decode.engine.core.scheduler.admitted) for decode in cluster.decode))
        assert counts == [[0, 0, 1], [0, 0, 2], [0, 1, 2]]


async def test_a_pool_takes_its_share_of_the_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "free_host_memory", lambda _: 64 << 20)
    async with start_cluster(tmp_path, grpc=False, kv_utilization=0.25) as cluster:
        seen = await stats(cluster.api)
        assert seen.decode.cache_capacity_bytes == 16 << 20
        assert seen.prefill.cache_capacity_bytes == pytest.approx(16 << 20, rel=0.01)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"priority": 1}, "needs nodes with --scheduling priority"),
        ({"priority": 101}, "between -100 and 100"),
        ({"session": {"ttl_seconds": 5}}, "needs an id"),
        ({"session": {"id": "s", "ttl_seconds": 0}}, "time limit"),
        ({"session": {"id": "s", "ttl_seconds": float("nan")}}, "time limit"),
        ({"history": [{"text": "hello"}]}, "needs a role"),
        ({"history": [{"role": "ROLE_USER"}] * 1025}, "earlier turns"),
    ],
)
async def test_a_bad_setting_names_its_fault(loaded, fields, cause):
    with pytest.raises(InvalidArgument, match=cause):
        await ask(loaded.api, "q", **fields)
