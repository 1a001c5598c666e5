import asyncio
import contextlib
import os
from dataclasses import replace
from pathlib import Path

import pytest

from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import Mismatch, Unavailable
from msa_core.proto import api
from msa_core.rpc.peers import Peers
from msa_core.runtime.memory import total_host_memory
from msa_core.settings import NodeSettings
from msa_server.gateway.nodes import cluster as cluster_module
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.launcher import defaults
from msa_server.launcher.layout import Layout, Span
from msa_server.launcher.processes import plan
from msa_server.launcher.roles import hosting
from tests.support import tiny
from tests.support.cluster import ask, eventually, start_cluster
from tests.support.files import write

CASE = tiny.CASES[0]


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"dtype": "bfloat16"}, "dtype bfloat16 against float32"),
        ({"block_size": 8}, "block size 8 against 16"),
        ({}, "config"),
    ],
)
async def test_a_mismatched_node_is_refused_by_name(changes, difference, tmp_path):
    peers, settings = Peers(), NodeSettings(device="cpu")
    other = tiny.checkpoint() if changes else tiny.variant(tmp_path / "model", rms_norm_eps=1e-3)
    async with hosting(settings, peers) as first, hosting(replace(settings, **changes), peers) as second:
        peers.add("p", await first.prefill(await first.load(tiny.checkpoint())))
        peers.add("d", await second.decode(await second.load(other)))
        cluster = Cluster(peers, ["p", "d"], Fingerprint.of(tiny.checkpoint()), lambda: asyncio.sleep(0, {}))
        with pytest.raises(Mismatch, match=f"no decode node is serving: the decode node at d .*{difference}"):
            await cluster.require("decode")
    assert [member.status.healthy for member in cluster.members] == [True, False]


async def test_each_request_goes_to_the_least_loaded_decode_node(tmp_path):
    """Load is counted in tokens, so no answer may grow to outweigh a prompt."""
    stopping = api.Stopping(max_tokens=100, ignore_eos=True)
    # Without a socket's buffers, a stream that isn't read stays open.
    starting = start_cluster(tmp_path, prefill=2, decode=3, grpc=False)
    async with starting as cluster, contextlib.AsyncExitStack() as streams:
        for token in range(10, 16):
            request = api.GenerateRequest(token_ids={"ids": [token] * 600}, stopping=stopping)
            await anext(await streams.enter_async_context(contextlib.aclosing(cluster.api.generate(request))))
        assert [len(decode.engine.core.scheduler.admitted) for decode in cluster.decode] == [2, 2, 2]


async def test_reads_fall_back_to_another_replica_and_a_lost_shard_is_named(tmp_path, monkeypatch):
    async def down(_):
        raise Unavailable("down")

    async with start_cluster(tmp_path, shards=2, replicas=2, grpc=False, corpus=tiny.CORPUS) as cluster:
        monkeypatch.setattr(cluster.memory[1], "score", down)
        answers = await asyncio.gather(*(ask(cluster.api, CASE["question"]) for _ in range(8)))
        assert {answer.transcript for answer in answers} == {CASE["transcript"]}
        monkeypatch.setattr(cluster.memory[3], "score", down)
        with pytest.raises(Unavailable, match="shard 1 is unavailable: down"):
            await ask(cluster.api, CASE["question"])
        await eventually(lambda: cluster.blocks_in_use == 0)


async def test_a_node_that_failed_a_probe_is_used_as_soon_as_it_is_back(tmp_path, monkeypatch):
    async def down(_):
        raise Unavailable("down")

    async with start_cluster(tmp_path, grpc=False, corpus=tiny.CORPUS) as cluster:
        with monkeypatch.context() as patch:
            patch.setattr(cluster.prefill[0], "info", down)
            await eventually(lambda: not cluster.gateway.ready)
            with pytest.raises(Unavailable, match="no prefill node is serving: down"):
                await ask(cluster.api, CASE["question"])
        assert (await ask(cluster.api, CASE["question"])).transcript == CASE["transcript"]


@pytest.mark.parametrize(("role", "call"), [("prefill", "prefill"), ("decode", "generate")])
async def test_a_failed_call_takes_a_dead_node_out_at_once_and_its_load_with_it(role, call, tmp_path, monkeypatch):
    def down(_):
        raise Unavailable("down")

    monkeypatch.setattr(cluster_module, "_PROBE_INTERVAL_SECONDS", 3600)
    async with start_cluster(tmp_path, grpc=False) as cluster:
        [member], [service] = cluster.gateway.cluster.healthy(role), getattr(cluster, role)
        member.status.kv_blocks_in_use = member.status.requests_running = 5
        monkeypatch.setattr(service, "info", down)
        monkeypatch.setattr(service, call, down)
        with pytest.raises(Unavailable):
            await ask(cluster.api, CASE["question"])
        await eventually(lambda: not member.status.healthy)
        assert member.status.kv_blocks_in_use == member.status.requests_running == 0


def test_devices_are_dealt_in_turn_and_shared_evenly():
    layout = Layout(replicas=1, devices=("cuda:0", "cuda:1", "cuda:2"), embedded=False)
    plans = plan([], Path("data"), NodeSettings(memory_fraction=0.8), layout, shards=[0, 1])
    assert [(p.role, p.settings.device, p.settings.memory_fraction) for p in plans] == [
        ("prefill", "cuda:0", 0.4),
        ("decode", "cuda:1", 0.8),
        ("memory", "cuda:2", 0.8),
        ("memory", "cuda:0", 0.4),
    ]


def test_each_rank_is_dealt_a_device():
    layout = Layout(devices=("cuda:0", "cuda:1", "cuda:2", "cuda:3"), embedded=False, decode_span=Span(tp=2))
    plans = plan([], Path("data"), NodeSettings(), layout, shards=[0])
    assert [(p.settings.device, p.settings.tp) for p in plans] == [("cuda:0", 1), ("cuda:1,cuda:2", 2), ("cuda:3", 1)]


@pytest.mark.parametrize(
    ("device", "has_cuda", "model"),
    [("auto", True, "MSA-4B"), ("cuda:1", False, "MSA-4B"), ("auto", False, "SmolLM2"), ("cpu", True, "SmolLM2")],
)
def test_the_default_model_follows_the_device(device, has_cuda, model, monkeypatch):
    monkeypatch.setattr(defaults, "_has_cuda", lambda: has_cuda)
    assert model in defaults.default_model(device)


@pytest.mark.parametrize(("limit", "model"), [(8 << 30, "360M"), (15 << 30, "1.7B"), ("max", "1.7B")])
def test_the_default_model_follows_the_memory_that_a_container_may_use(limit, model, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sysconf", lambda name: 1 << 18)
    write(tmp_path / "sys/fs/cgroup/memory.max", f"{limit}\n")
    write(tmp_path / "sys/fs/cgroup/memory.stat", "anon 0\n")
    monkeypatch.setattr(defaults, "total_host_memory", lambda: total_host_memory(tmp_path))
    assert model in defaults.default_model("cpu")
