import asyncio
import contextlib

import grpc
import pytest
import torch

from msa_core.engine.model_runner import ModelRunner
from msa_core.errors import InvalidArgument, MsaError
from msa_core.proto import api, api_pb2_grpc
from msa_core.sampling.draw import DrawBatch
from msa_core.sampling.params import Sampling, Stopping
from msa_core.sampling.sampler import Sampled
from msa_server.gateway.nodes.requests import Prompt
from prefill_node.routing.router import Router
from tests.support import tiny
from tests.support.cluster import ask, eventually, generate, record_batches, stall_prompts, start_cluster
from tests.support.reference import assert_logits_of
from tests.support.steps import greedy, stepping

ENDLESS = api.GenerateRequest(text="Once", stopping=api.Stopping(max_tokens=30_000, ignore_eos=True))
CASE = tiny.CASES[12]


async def test_more_requests_than_the_pool_holds_all_finish_unchanged(tmp_path):
    async with start_cluster(tmp_path, corpus=tiny.CORPUS, kv_tokens=400, block_size=4) as cluster:
        scheduler, stopping = cluster.decode[0].engine.core.scheduler, api.Stopping(max_tokens=70)
        asking = asyncio.gather(*(ask(cluster.api, case["question"], stopping=stopping) for case in tiny.CASES))
        await eventually(lambda: scheduler.waiting)
        assert [answer.transcript for answer in await asking] == [case["transcript"] for case in tiny.CASES]
        await eventually(lambda: cluster.blocks_in_use == 0)
        await assert_logits_of(cluster.gateway, tiny.CASES[8:16])


async def test_a_request_that_can_never_fit_is_refused_and_never_reaches_prefill(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, kv_tokens=32) as cluster:
        monkeypatch.setattr(cluster.prefill[0], "prefill", lambda job: pytest.fail("prefill was called"))
        with pytest.raises(InvalidArgument, match=r"41 tokens.*holds 32"):
            await generate(cluster.api, token_ids={"ids": [5] * 40})


async def test_a_request_joins_a_running_batch(loaded, monkeypatch):
    batches = record_batches(monkeypatch)
    async with contextlib.aclosing(loaded.api.generate(ENDLESS)) as running:
        await anext(running)
        await assert_logits_of(loaded.gateway, [CASE], at_once=False)
    assert max(len(runs) for role, _, runs in batches if role == "decode") >= 2
    await eventually(lambda: loaded.blocks_in_use == 0)


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
@pytest.mark.parametrize("stage", ["decoding", "silent prefill"])
async def test_cancellation_and_deadlines_free_everything(loaded, stage, ending, monkeypatch):
    if stage == "silent prefill":
        stall_prompts(monkeypatch)
    await eventually(lambda: loaded.blocks_in_use == 0)
    prefill = loaded.prefill[0]
    async with grpc.aio.insecure_channel(loaded.address) as channel:
        call = api_pb2_grpc.InferenceServiceStub(channel).Generate(
            ENDLESS, timeout=1.5 if ending == "deadline" else None
        )
        await eventually(lambda: loaded.blocks_in_use and (stage == "decoding" or prefill.requests))
        if ending == "cancel":
            call.cancel()
        assert await call.code() == (
            grpc.StatusCode.CANCELLED if ending == "cancel" else grpc.StatusCode.DEADLINE_EXCEEDED
        )
        await eventually(lambda: not loaded.blocks_in_use and not prefill.requests, seconds=5)
    assert all(member.tokens == 0 for member in loaded.gateway.cluster.members)


async def test_a_finished_stream_that_nobody_reads_keeps_no_one_out(tmp_path):
    def request(token):
        return {"token_ids": {"ids": [token] * 40}, "stopping": {"max_tokens": 8, "ignore_eos": True}}

    async with start_cluster(tmp_path, grpc=False, kv_tokens=64) as cluster:
        unread = cluster.api.generate(api.GenerateRequest(**request(5)))
        await anext(unread)
        assert len((await generate(cluster.api, **request(6))).token_ids) == 8
        assert len([event async for event in unread][-1].completion.token_ids) == 8


async def test_a_transfer_that_fails_in_the_pool_leaves_nothing_wrong_in_the_cache(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, grpc=False, one_engine=True, corpus=tiny.CORPUS) as cluster:
        with torch.inference_mode():
            cluster.decode[0].engine.core.runner.cache.kv[:, :50] = torch.nan
        with monkeypatch.context() as patch:
            patch.setattr(cluster.decode[0].engine.core.runner, "transfer", lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                await ask(cluster.api, CASE["question"])
        await assert_logits_of(cluster.gateway, [CASE])


async def test_a_step_that_fails_after_its_launch_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    request = {"token_ids": {"ids": [5] * 40}, "stopping": {"max_tokens": 2}}
    async with start_cluster(tmp_path, grpc=False, one_engine=True) as cluster:
        with monkeypatch.context() as patch:
            patch.setattr(Sampled, "wait", lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                await generate(cluster.api, **request)
        assert [(await generate(cluster.api, **request)).usage.cached_tokens for _ in range(2)] == [0, 32]


async def test_a_step_that_runs_out_of_memory_before_its_upload_loses_no_block_table_entry(tmp_path, monkeypatch):
    upload, failures = ModelRunner._upload, [MemoryError()]

    def failing_once(runner, inputs):
        if failures and len(inputs.edges.token_ids) == len(inputs.edges.table_places) == 2:
            raise failures.pop()
        return upload(runner, inputs)

    async def both():
        prompts = [Prompt([token] * 8) for token in (5, 6)]
        return await asyncio.gather(*(greedy(cluster.gateway, prompt, 30) for prompt in prompts))

    async with start_cluster(tmp_path, grpc=False, one_engine=True, block_size=1, speculation=False) as cluster:
        with monkeypatch.context() as patch:
            patch.setattr(ModelRunner, "_upload", failing_once)
            disturbed = await both()
        await cluster.api.reset_cache(api.ResetCacheRequest())
        torch.testing.assert_close(disturbed, await both(), **tiny.TOLERANCE)
    assert not failures


@pytest.mark.parametrize(("owner", "name"), [(ModelRunner, "forward"), (Router, "query"), (DrawBatch, "apply")])
async def test_an_exception_in_a_worker_fails_that_request_and_the_next_succeeds(loaded, owner, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *_: 1 / 0)
        with pytest.raises(MsaError, match="ZeroDivisionError"):
            await ask(loaded.api, CASE["question"])
    assert (await ask(loaded.api, CASE["question"])).transcript == CASE["transcript"]
    await eventually(lambda: loaded.blocks_in_use == 0)
    await assert_logits_of(loaded.gateway, [CASE])


async def test_one_token_and_none(loaded):
    one = await generate(loaded.api, text="Once", stopping={"max_tokens": 1, "ignore_eos": True})
    assert (len(one.token_ids), one.finish_reason) == (1, api.FINISH_REASON_LENGTH)
    none = await generate(loaded.api, text="Once", stopping={"stop_token_ids": one.token_ids})
    assert (none.text, none.usage.completion_tokens, none.finish_reason) == ("", 0, api.FINISH_REASON_STOP)


async def test_a_seed_fixes_the_text_whatever_runs_beside_it(loaded):
    async def tokens(seed):
        sampling, stopping = {"temperature": 3, "top_p": 0.95, "seed": seed}, {"max_tokens": 25, "ignore_eos": True}
        return tuple((await generate(loaded.api, text="Once", sampling=sampling, stopping=stopping)).token_ids)

    alone = await tokens(1)
    *_, again, other, unseeded, unseeded_again = await asyncio.gather(*map(tokens, [5, 6, 7, 1, 2, None, None]))
    assert alone == again and len({alone, other, unseeded, unseeded_again}) == 4


@pytest.mark.parametrize("overshoot", [0, 1, 9])
async def test_a_rewind_leaves_no_trace_in_the_cache_or_the_sampler(loaded, overshoot):
    async def after_rewind(extra):
        async with stepping(
            loaded.gateway, Prompt([5, 6, 7]), 4 + extra, Sampling(temperature=3, seed=4)
        ) as generation:
            before, _ = await generation.take(4 + extra)
            await generation.rewind(4, [8, 9], Stopping(10))
            return before[:4], *await generation.take(10)

    (before, ids, logits), (_, expected_ids, _) = await after_rewind(overshoot), await after_rewind(3)
    assert ids == expected_ids
    _, fresh = await greedy(loaded.gateway, Prompt([5, 6, 7, *before, 8, 9, *ids[:-1]]), 1)
    torch.testing.assert_close(logits[-1:], fresh, **tiny.TOLERANCE)
