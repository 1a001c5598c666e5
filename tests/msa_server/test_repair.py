"""Replicas that are new, behind or damaged."""

import contextlib
import shutil

import pytest

from memory_node.storage import stored
from memory_node.storage.segment import read_outline
from msa_core.errors import Unavailable
from msa_core.proto import node
from tests.support import tiny
from tests.support.cluster import bank_status, compact, delete, eventually, put, scores, start_cluster
from tests.support.reference import assert_stored_kv_is_right
from tests.support.segments import DAMAGES, assert_agree, segments

CASE = tiny.CASES[12]


async def load_in_parts(client):
    for start in range(0, 40, 10):
        await put(client, dict(enumerate(tiny.CORPUS[start : start + 10], start)))


async def level(cluster):
    positions = {replica.shard.position for memory in cluster.memory for replica in memory.replicas.values()}
    return all(memory.replicas for memory in cluster.memory) and positions == {(await bank_status(cluster.api)).version}


async def test_a_restart_encodes_nothing_and_a_lost_shard_is_encoded_again(tmp_path, catalog, encoded):
    async def run(expected_encodings):
        encoded.clear()
        async with start_cluster(tmp_path, catalog=catalog, shards=2, corpus=tiny.CORPUS) as cluster:
            await assert_stored_kv_is_right(cluster, CASE)
            assert len(encoded) in expected_encodings

    await run([40])
    await run([0])
    shutil.rmtree(tmp_path / "memory" / "replica-0" / "shard-0")
    await run(range(15, 25))


async def test_new_and_lagging_replicas_copy_from_a_peer_past_what_was_purged(tmp_path, catalog, encoded):
    async with start_cluster(tmp_path, catalog=catalog, shards=2, replicas=2) as cluster:
        await load_in_parts(cluster.api)
    async with start_cluster(tmp_path, catalog=catalog, shards=2) as cluster:
        await delete(cluster.api, "3", "4", "5")
        await put(cluster.api, {"6": "replaced", "new": "added"})
        await compact(cluster.api)
    encoded.clear()
    async with start_cluster(tmp_path, catalog=catalog, shards=2, replicas=3, corpus={"new": "added"}) as cluster:
        await eventually(lambda: level(cluster))
        assert_agree(tmp_path.glob("memory/*"), {number for _, number in await scores(cluster.api)})
    assert not encoded


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("replicas", "encodings"), [(1, 10), (2, 0)])
async def test_only_a_damaged_segment_is_copied_or_encoded_again(damage, replicas, encodings, tmp_path, encoded):
    async with start_cluster(tmp_path, replicas=replicas, grpc=False) as cluster:
        await load_in_parts(cluster.api)
    DAMAGES[damage](segments(tmp_path / "memory" / "replica-0")[1])
    encoded.clear()
    async with start_cluster(tmp_path, replicas=replicas, grpc=False, corpus=tiny.CORPUS) as cluster:
        await eventually(lambda: level(cluster))
        await assert_stored_kv_is_right(cluster, CASE)
        assert_agree(tmp_path.glob("memory/*"), set(range(40)))
    assert len(encoded) == encodings


@pytest.mark.parametrize("finder", ["compaction", "scrub", "export"])
async def test_a_bit_that_flips_while_serving_is_found_and_never_spread(finder, tmp_path):
    async with start_cluster(tmp_path, replicas=2, grpc=False) as cluster:
        await load_in_parts(cluster.api)
        if finder == "compaction":
            await delete(cluster.api, "12")
        shutil.copytree(tmp_path / "memory" / "replica-0", tmp_path / "sound")
        DAMAGES["flipped"](segments(tmp_path / "memory" / "replica-0")[1])
        if finder == "export":
            await cluster.memory[1].drop(node.DropRequest(uuids=list(cluster.memory[1].replicas)))
        else:
            await compact(cluster.api)
        await put(cluster.api, {"12": ("", {"wakes": "the indexer"})} if finder == "compaction" else {})
        await eventually(lambda: level(cluster))
        assert_agree([tmp_path / "sound", *tmp_path.glob("memory/*")], set(range(40)) - {12}, exactly=False)


async def test_a_replica_that_cannot_write_holds_up_nobody_and_catches_up_later(tmp_path, monkeypatch):
    def write(folder, segment):
        if "replica-1" in folder.parts:
            raise OSError(28, "No space left on device")
        return write_segment(folder, segment)

    async def reported():
        status = await bank_status(cluster.api)
        return status.lagging_replicas == 1 and "No space left" in status.problem

    async with start_cluster(tmp_path, replicas=2) as cluster:
        with monkeypatch.context() as patch:
            write_segment = stored.write_segment
            patch.setattr(stored, "write_segment", write)
            await load_in_parts(cluster.api)
            for _ in range(4):
                await assert_stored_kv_is_right(cluster, CASE)
            await eventually(reported)
        await eventually(lambda: level(cluster))
        assert_agree(tmp_path.glob("memory/*"), set(range(40)))


async def test_reads_are_spread_over_the_replicas(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, replicas=3, grpc=False, corpus=tiny.CORPUS) as cluster:
        asked = set()
        for memory in cluster.memory:
            monkeypatch.setattr(memory, "score", lambda r, m=memory, score=memory.score: asked.add(m) or score(r))
        for _ in range(60):
            await scores(cluster.api)
        assert len(asked) == 3


async def test_a_delete_needs_no_prefill_node(tmp_path, monkeypatch):
    async def down(_):
        raise Unavailable("down")

    async with start_cluster(tmp_path, shards=2, grpc=False, corpus=["a", "b"]) as cluster:
        monkeypatch.setattr(cluster.prefill[0], "encode", down)
        await delete(cluster.api, "0")
        assert list(await scores(cluster.api)) == [("1", 1)]


@pytest.mark.parametrize("replicas", [1, 2])
async def test_damage_that_a_question_meets_is_repaired_and_changes_no_answer(replicas, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "SIDECAR_BYTES", 0)
    async with start_cluster(tmp_path, replicas=replicas, grpc=False) as cluster:
        await load_in_parts(cluster.api)
        before, path = await scores(cluster.api), segments(tmp_path / "memory" / "replica-0")[1]
        with path.open("r+b") as file:
            file.seek(read_outline(path).offsets["keys"])
            file.write(b"damage")
        while path.exists() and b"damage" in path.read_bytes():
            with contextlib.suppress(*([Unavailable] if replicas == 1 else [])):
                assert await scores(cluster.api) == pytest.approx(before, abs=1e-5)
        await eventually(lambda: level(cluster))
        await assert_stored_kv_is_right(cluster, CASE)
        assert_agree(tmp_path.glob("memory/*"), set(range(40)))
