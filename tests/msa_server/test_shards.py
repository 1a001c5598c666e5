"""Adding and draining shards."""

import asyncio
import contextlib
from itertools import count

import pytest

from msa_core.errors import InvalidArgument, Mismatch, NotFound, Unavailable
from msa_core.proto import api
from msa_core.rpc.peers import Peers
from msa_core.runtime.tasks import running
from msa_core.settings import NodeSettings
from msa_server.gateway.catalog import banks, moving, topology
from msa_server.launcher.roles import hosting
from tests.support import tiny
from tests.support.cluster import ask, behind_port, eventually, hold, listed, put, scores, start_cluster
from tests.support.command import msa
from tests.support.reference import assert_stored_kv_is_right
from tests.support.segments import assert_agree, segments

CASE = tiny.CASES[12]


async def add(client, **fields):
    return (await client.add_shard(api.AddShardRequest(**fields))).shard


async def drain(client, shard, **fields):
    return (await client.drain_shard(api.DrainShardRequest(shard=shard, **fields))).shard


async def loads(client):
    return [shard.chunks for shard in (await client.status(api.StatusRequest())).shards]


async def test_passages_move_while_it_answers_with_no_encoding_and_no_change(tmp_path, catalog, encoded, monkeypatch):
    monkeypatch.setattr(moving, "_BATCH_PASSAGES", 12)
    async with start_cluster(tmp_path, catalog=catalog, replicas=2, corpus=tiny.CORPUS) as cluster:
        client, before, transcripts = cluster.api, await scores(cluster.api), []
        [total] = await loads(client)

        async def keep_asking():
            for _ in range(10_000):
                transcripts.append((await ask(client, CASE["question"])).transcript)
                assert await scores(client) == pytest.approx(before, abs=1e-4)

        async with running(keep_asking()) as asking:
            assert (await add(client)).shard == 1 and (await add(client)).state == api.SHARD_STATE_ACTIVE
            assert max(even := await loads(client)) - min(even) <= 6 and sum(even) == total
            assert (await drain(client, 0)).state == api.SHARD_STATE_DRAINED
            assert (await loads(client))[0] == 0 and not list(tmp_path.glob("memory/*/shard-0/*/*"))
            assert (await add(client)).shard == 0 and min(await loads(client)) > total / 4
            await drain(client, 2)
            assert not asking.done(), asking.exception()
        assert set(transcripts) == {CASE["transcript"]} and len(encoded) == 40
    assert_agree(tmp_path.glob("memory/*"), set(range(40)))


async def test_writes_during_a_drain_are_kept(tmp_path, catalog, monkeypatch):
    monkeypatch.setattr(moving, "_BATCH_PASSAGES", 4)
    async with start_cluster(tmp_path, catalog=catalog, shards=2, corpus=tiny.CORPUS) as cluster:
        draining = asyncio.create_task(drain(cluster.api, 1))
        for turn in count():
            await put(cluster.api, {turn % 40: f"turn {turn}"})
            if draining.done():
                break
        await draining
        assert turn > 1 and [id for id, _ in sorted(await scores(cluster.api))] == sorted(await listed(cluster.api))
    assert not segments(tmp_path / "memory" / "replica-0" / "shard-1")


async def test_a_round_that_began_before_a_drains_end_does_not_fill_the_shard_again(tmp_path, monkeypatch):
    def release(db, shard):
        return began.is_set() and real_release(db, shard)

    real_release, began = topology.release, asyncio.Event()
    monkeypatch.setattr(topology, "release", release)
    async with start_cluster(tmp_path, shards=2, corpus=tiny.CORPUS, grpc=False) as cluster:
        catalog, draining = cluster.gateway.catalog, asyncio.create_task(drain(cluster.api, 1))

        async def emptied():
            bank = await catalog.read(banks.get, "default")
            return not bank.shards[1].chunks and bank.horizon == bank.version

        await eventually(emptied)
        began, gate = hold(monkeypatch, cluster.gateway.models.current.indexer._steps._replicas, "of")
        writing = asyncio.create_task(put(cluster.api, {"new": "text"}))
        await asyncio.wait([draining], timeout=1)
        gate.set()
        await asyncio.gather(writing, draining)
        await put(cluster.api, {"later": "text"})
    assert not segments(tmp_path / "memory" / "replica-0" / "shard-1")


async def test_a_restart_follows_both_the_flags_and_what_was_done_while_serving(tmp_path, catalog, encoded):
    @contextlib.asynccontextmanager
    async def serving(shards, expected):
        async with start_cluster(tmp_path, catalog=catalog, shards=shards, corpus=tiny.CORPUS, grpc=False) as cluster:
            assert [memory._index for memory in cluster.memory] == expected
            yield cluster.api
            await assert_stored_kv_is_right(cluster, CASE)

    async def even():
        return max(chunks := await loads(client)) - min(chunks) <= 6

    async with serving(1, [0]):
        pass
    async with serving(2, [0, 1]) as client:
        await eventually(even)
    with pytest.raises(Mismatch, match=r"spread over 2 shards, and the cluster has 1.*msa shard drain 1"):
        async with serving(1, []):
            pass
    async with serving(2, [0, 1]) as client:
        await add(client)
        await drain(client, 1, background=True)
    async with serving(2, [0, 1, 2]) as client:
        await drain(client, 1)
    async with serving(2, [0, 2]):
        pass
    async with serving(None, [0, 2]) as client:
        await drain(client, 2)
    async with serving(1, [0]):
        assert len(encoded) == 40


async def test_a_shard_added_by_address_is_found_by_every_gateway(tmp_path, catalog):
    settings = NodeSettings(device="cpu")
    async with (
        contextlib.aclosing(Peers()) as peers,
        hosting(settings, peers) as host,
        behind_port(host.memory(tmp_path / "elsewhere", 5, settings), "MemoryService") as address,
        start_cluster(tmp_path, catalog=catalog, corpus=tiny.CORPUS) as cluster,
        cluster.another_gateway() as other,
    ):
        with pytest.raises(InvalidArgument, match="start `msa node memory --shard 1` first"):
            await add(other)
        added = await add(cluster.api, nodes=[address])
        assert (added.shard, added.healthy_replicas) == (5, 1) and added.chunks
        assert (await ask(other, CASE["question"])).transcript == CASE["transcript"]


async def test_an_impossible_change_names_its_fault(tmp_path):
    async with start_cluster(tmp_path, corpus=["a"]) as cluster:
        async with behind_port(cluster.memory[0]) as closed:
            pass
        prefill = cluster.gateway.cluster.healthy("prefill")[0].address
        for call, error, cause in (
            (drain(cluster.api, 0), InvalidArgument, "the only one"),
            (drain(cluster.api, 7), NotFound, "no shard 7"),
            (drain(cluster.api, None), InvalidArgument, "name the shard"),
            (add(cluster.api, nodes=[prefill]), InvalidArgument, "not a memory node"),
            (add(cluster.api, nodes=[closed]), Unavailable, "can't reach"),
        ):
            with pytest.raises(error, match=cause):
                await call
        assert len(await loads(cluster.api)) == 1


async def test_migrate_refuses_to_give_up_a_shard_until_it_is_drained(tmp_path):
    async def migrate(shards):
        return await asyncio.to_thread(msa, "migrate", "--data", tmp_path, "--shards", shards, check=False)

    async with start_cluster(tmp_path, shards=2, grpc=False, corpus=tiny.CORPUS) as cluster:
        refused = await migrate(1)
        assert refused.returncode and "run `msa shard drain 1` first" in refused.stderr
        assert (await migrate(2)).returncode == 0
        await cluster.api.drain_shard(api.DrainShardRequest(shard=1))
        assert (await migrate(1)).returncode == 0
