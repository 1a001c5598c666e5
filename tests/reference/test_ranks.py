"""Tensor parallelism."""

import asyncio

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from msa_core.distributed.partition import Partition
from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_core.runtime.device import pick_devices
from msa_server.client.connection import connect
from tests.support import tiny
from tests.support.cluster import ask, eventually, generate, start_cluster, stats
from tests.support.command import assert_all_end, daemon
from tests.support.reference import ROUNDS, assert_every_steps_logits
from tests.support.steps import greedy, memory_prompt

SMALL = {"kv_tokens": 448, "block_size": 4, "kv_watermark": 0}


@given(count=st.integers(1, 50), degree=st.integers(1, 8))
def test_the_ranks_parts_make_the_whole_and_the_first_is_the_largest(count, degree):
    parts = [list(range(count)[Partition(rank, degree).of(count)]) for rank in range(degree)]
    assert [index for part in parts for index in part] == list(range(count))
    assert len(parts[0]) == max(map(len, parts)) <= min(map(len, parts)) + 1


@pytest.mark.parametrize(
    ("degrees", "device"),
    [
        pytest.param((1, 2), "cpu", marks=pytest.mark.long),
        pytest.param((2, 1), "cpu", marks=pytest.mark.long),
        pytest.param((2, 2), "cpu", marks=pytest.mark.long),
        pytest.param((2, 2), "cuda", marks=pytest.mark.real_gpu),
    ],
    ids=str,
)
async def test_the_references_transcripts_and_every_steps_logits_are_unchanged(degrees, device, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    async with start_cluster(tmp_path, corpus=tiny.CORPUS, degrees=degrees, device=device, kv_tokens=32768) as cluster:
        answers = await asyncio.gather(*(ask(cluster.api, case["question"]) for case in tiny.CASES))
        assert [answer.transcript for answer in answers] == [case["transcript"] for case in tiny.CASES]
        await asyncio.gather(*(assert_every_steps_logits(cluster.gateway, *entry) for entry in ROUNDS))
        assert cluster.decode[0].engine.core.runner.cache.kv.shape[4] == 2 // degrees[1]


@pytest.mark.long
async def test_ranks_swap_fork_and_keep_int8_kv_as_one_does(tmp_path):
    async def run(**settings):
        async with start_cluster(
            tmp_path, corpus=tiny.CORPUS, grpc=False, kv_dtype="int8", swap_tokens=10_000, **SMALL, **settings
        ) as cluster:
            answers = await asyncio.gather(
                *(ask(cluster.api, case["question"], decoding={"beams": 2}) for case in tiny.CASES[8:16])
            )
            _, logits = await greedy(cluster.gateway, await memory_prompt(cluster.gateway, ROUNDS[0][2]), 4)
            seen = (await stats(cluster.api)).decode
            assert seen.swaps and seen.copied_blocks
            return [answer.transcript for answer in answers], logits, seen.cache_capacity_bytes

    whole, split = await run(), await run(degrees=(2, 2))
    assert (split[0], split[2]) == (whole[0], whole[2])
    assert_close(split[1], whole[1], atol=0.02, rtol=0)  # A number at the edge of an int8 step may round either way.


@pytest.mark.long
async def test_more_ranks_than_kv_heads_are_refused(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(InvalidArgument, match="2 KV heads"):
        async with start_cluster(tmp_path, degrees=(3, 1)):
            pass
    assert set(psutil.Process().children()) <= before


def test_each_rank_needs_one_device():
    assert pick_devices("cpu", 2) == pick_devices("cpu,cpu", 2) == [torch.device("cpu")] * 2
    with pytest.raises(InvalidArgument, match="each of 3"):
        pick_devices("cpu,cpu", 3)


@pytest.mark.long
async def test_a_dead_rank_ends_its_node_and_the_answer_goes_on_elsewhere(tmp_path):
    async def decoders():
        return [node for node in (await client.status(api.StatusRequest())).nodes if node.role == "decode"]

    async def restarted():
        return all(node.healthy and node.pid != busy.pid for node in await decoders())

    request = {
        "text": "Once",
        "stopping": {"max_tokens": 400, "ignore_eos": True},
        "sampling": {"temperature": 1, "seed": 1},
    }
    flags = ("--model", tiny.MODEL, "--data", tmp_path, "--decode=2", "--decode-tp=2", "--kv-tokens=4096")
    with daemon(tmp_path / "log", "serve", *flags) as server:
        async with connect(await asyncio.to_thread(lambda: server.address)) as client:
            events = client.generate(api.GenerateRequest(**request))
            await anext(events)
            [busy] = [psutil.Process(node.pid) for node in await decoders() if node.requests_running]
            [rank] = busy.children()
            ports = [c.laddr.ip for p in (busy, rank) for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
            assert all(ip.endswith("127.0.0.1") for ip in ports) and len(ports) >= 3
            rank.kill()
            moved = [event async for event in events][-1].completion
            assert moved.usage.moves == 1 and moved.token_ids == (await generate(client, **request)).token_ids
            assert_all_end([busy])
            await eventually(restarted, 100)

            # And no rank outlives its node.
            node = psutil.Process((await decoders())[0].pid)
            ranks = node.children()
            node.kill()
            assert_all_end(ranks)
        family = server.children
    assert_all_end(family)
