"""Tensor parallelism, pipeline stages and stripes."""

import asyncio
import sys

import psutil
import pytest
import torch
from torch.testing import assert_close

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_core.runtime.device import pick_devices
from msa_server.client.connection import connect
from msa_server.gateway.nodes.requests import Prompt
from tests.support import tiny
from tests.support.cluster import ask, eventually, generate, start_cluster, stats
from tests.support.command import assert_all_end, daemon
from tests.support.reference import ROUNDS, assert_every_steps_logits, assert_logits_of
from tests.support.steps import greedy, memory_prompt
from tests.support.transports import needs_nixl

SMALL = {"kv_tokens": 448, "block_size": 4, "kv_watermark": 0}


TP, PP, STRIPED = {"tp": 2}, {"pp": 2}, {"tp": 2, "stripe_kv": True}


def case(prefill, decode, transport="auto", marks=pytest.mark.long, device="cpu"):
    name = " to ".join(",".join(f"{k}={v}" for k, v in span.items()) or "1" for span in (prefill, decode))
    marks = [marks, needs_nixl] if transport == "nixl" else marks
    return pytest.param((prefill, decode), transport, device, marks=marks, id=f"{name} by {transport} on {device}")


@pytest.mark.parametrize(
    ("spans", "transport", "device"),
    [
        *(case({}, {}, transport, ()) for transport in ("grpc", "auto")),
        case({}, {}, "nixl"),
        case({}, TP),
        case(TP, {}, "nixl"),
        case(TP, TP, "grpc"),
        case({"tp": 3}, {"tp": 4}),
        case(PP, PP | {"stage_layers": "3,1"}),
        case(PP | TP | {"stage_layers": "1,3"}, STRIPED, "grpc"),
        case(STRIPED, {"tp": 3, "stripe_kv": True}, "nixl"),
        case(TP, TP, marks=pytest.mark.real_gpu, device="cuda"),
        case(PP, STRIPED, marks=pytest.mark.real_gpu, device="cuda"),
    ],
)
async def test_the_references_transcripts_and_every_steps_logits_are_unchanged(spans, transport, device, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    settings = {"device": device, "kv_tokens": 32768, "kv_transport": transport}
    async with start_cluster(tmp_path, corpus=tiny.CORPUS, spans=spans, **settings) as cluster:
        answers = await asyncio.gather(*(ask(cluster.api, case["question"]) for case in tiny.CASES))
        assert [answer.transcript for answer in answers] == [case["transcript"] for case in tiny.CASES]
        await asyncio.gather(*(assert_every_steps_logits(cluster.gateway, *entry) for entry in ROUNDS))
        [decode] = [node for node in (await cluster.api.status(api.StatusRequest())).nodes if node.role == "decode"]
        assert decode.kv_transport == transport.replace("auto", "shared" if sys.platform == "linux" else "grpc")
        ranks = spans[1].get("tp", 1) * spans[1].get("pp", 1)
        own_bytes = cluster.decode[0].engine.core.runner.cache.kv.nbytes
        assert (own_bytes < decode.stats.cache_capacity_bytes) == (ranks > 1)


@pytest.mark.long
async def test_a_context_larger_than_one_ranks_pool_is_decoded_over_stripes(tmp_path):
    prompt = Prompt([5 + index % 300 for index in range(150)])
    async with start_cluster(tmp_path, grpc=False, one_engine=True) as cluster:
        expected = await greedy(cluster.gateway, prompt, 40)
    async with start_cluster(tmp_path, spans=(STRIPED, STRIPED), kv_tokens=96, step_tokens=64) as cluster:
        assert cluster.decode[0].engine.core.runner.cache.kv.shape[1:3] == (6, 16)
        assert_close(await greedy(cluster.gateway, prompt, 40), expected, **tiny.TOLERANCE)


@pytest.mark.long
@pytest.mark.parametrize("span", [PP | {"tp": 3}, STRIPED], ids=["stages", "stripes"])
async def test_ranks_share_their_cache_through_a_folder(span, tmp_path):
    settings = {"grpc": False, "one_engine": True, "spans": [span], "shared_cache": str(tmp_path / "kv")}
    async with start_cluster(tmp_path, corpus=tiny.CORPUS, **settings) as cluster:
        await assert_logits_of(cluster.gateway, tiny.CASES[13:14])
        await cluster.prefill[0].flush()
        await cluster.prefill[0].engine.reset_cache()
        await assert_logits_of(cluster.gateway, tiny.CASES[13:14])
        assert (await stats(cluster.api)).prefill.shared_cache_hits


@pytest.mark.long
async def test_stages_with_int8_weights_and_a_router_that_reads_q_and_k_compute_as_one_rank_does(tmp_path):
    async def run(name, **settings):
        async with start_cluster(
            tmp_path / name, checkpoint, corpus=tiny.CORPUS, weights="int8", **settings
        ) as cluster:
            return await greedy(cluster.gateway, await memory_prompt(cluster.gateway, ROUNDS[0][2]), 8)

    checkpoint = tiny.variant(tmp_path / "model", {"decouple_router": False})
    assert_close(await run("split", spans=(PP | {"stage_layers": "3,1"}, PP)), await run("whole"), **tiny.TOLERANCE)


@pytest.mark.parametrize("span", [TP, PP, STRIPED | {"kv_tokens": 224, "block_size": 2}], ids=["tp", "pp", "stripes"])
@pytest.mark.long
async def test_ranks_swap_fork_and_keep_int8_kv_as_one_does(span, tmp_path):
    async def run(**settings):
        async with start_cluster(
            tmp_path, corpus=tiny.CORPUS, kv_dtype="int8", swap_tokens=10_000, **SMALL, **settings
        ) as cluster:
            answers = await asyncio.gather(
                *(ask(cluster.api, case["question"], decoding={"beams": 2}) for case in tiny.CASES[8:16])
            )
            _, logits = await greedy(cluster.gateway, await memory_prompt(cluster.gateway, ROUNDS[0][2]), 4)
            seen = (await stats(cluster.api)).decode
            assert seen.swaps and seen.copied_blocks
            return [answer.transcript for answer in answers], logits, seen.cache_capacity_bytes

    whole, split = await run(), await run(spans=(span, span))
    assert (split[0], split[2]) == (whole[0], whole[2])
    assert_close(split[1], whole[1], atol=0.02, rtol=0)  # A number at the edge of an int8 step may round either way.


@pytest.mark.long
async def test_more_ranks_than_heads_are_refused(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(InvalidArgument, match="4 attention heads"):
        async with start_cluster(tmp_path, spans=({"tp": 5}, {})):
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
