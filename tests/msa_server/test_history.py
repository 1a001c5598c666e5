"""A catalog that is put back from a backup, and a replica that joins with nothing."""

import asyncio
import shutil

import pytest

from memory_node.readiness import ALONE_SECONDS, Readiness
from msa_core.errors import Unavailable
from msa_core.proto import api, node
from msa_server.gateway.catalog import banks
from tests.support import stored, tiny
from tests.support.cluster import ask, compact, delete, eventually, hold, listed, put, scores, start_cluster
from tests.support.reference import assert_stored_kv_is_right

LOST = {f"lost {n}": text for n, text in enumerate(tiny.CORPUS[:4])}


@pytest.mark.parametrize("added", [0, 2, 4, 7], ids=["behind", "still behind", "level", "ahead"])
async def test_shards_that_outlived_their_catalog_are_rebuilt(added, tmp_path, encoded):
    first, later = dict(enumerate(tiny.CORPUS[:30])), dict(enumerate(tiny.CORPUS[30 : 30 + added], 30))
    options = {"shards": 2, "replicas": 2, "grpc": False}
    data = tmp_path / "data"
    async with start_cluster(data, corpus=first, **options):
        pass
    shutil.copy(data / "catalog.sqlite", tmp_path / "backup")
    async with start_cluster(data, corpus=LOST, **options) as cluster:
        await compact(cluster.api)
    stale = shutil.copytree(data / "memory", tmp_path / "stale")

    # The catalog goes on from the backup while the old shards are away, so that any position can come about.
    shutil.copy(tmp_path / "backup", data / "catalog.sqlite")
    shutil.rmtree(data / "memory")
    async with start_cluster(data, **options) as cluster:
        await put(cluster.api, later)
        expected = await scores(cluster.api)
    shutil.rmtree(data / "memory")
    stale.rename(data / "memory")

    async with start_cluster(data, **options) as cluster:
        await cluster.gateway.await_shards()
        assert await scores(cluster.api) == pytest.approx(expected, abs=1e-4)
        await put(cluster.api, tiny.CORPUS)
        await assert_stored_kv_is_right(cluster, tiny.CASES[0])
    encoded.clear()
    async with start_cluster(data, **options) as cluster:
        await cluster.gateway.await_shards()
        assert not encoded


async def test_a_backup_in_the_released_format_is_told_from_later_writes(tmp_path):
    data = shutil.copytree(released := stored.ROOT / "format-2-native", tmp_path / "data")
    model = stored.checkpoint(released.name, tmp_path)
    async with start_cluster(data, model, shards=None, grpc=False, corpus=LOST):
        pass
    shutil.copy(released / "catalog.sqlite", data)
    async with start_cluster(data, model, shards=None, grpc=False, corpus={"new": tiny.CORPUS[9]}) as cluster:
        assert {id for id, _ in await scores(cluster.api)} == set(await listed(cluster.api))
        await delete(cluster.api, "new")
        await stored.assert_holds(cluster.api, data)


async def test_a_replica_refuses_to_be_read_as_another_history(loaded):
    bank = (await loaded.gateway.catalog.read(banks.get, "default")).to_proto()
    request = node.FetchRequest(bank=bank, layer=2, passages=[{"number": 0, "version": bank.visible.position}])
    assert [message async for message in loaded.memory[0].fetch(request)]
    request.bank.visible.mark += 1
    with pytest.raises(Unavailable, match="another history"):
        await anext(loaded.memory[0].fetch(request))


async def test_an_empty_replica_is_ready_only_once_it_could_stand_in(tmp_path, monkeypatch):
    async def stopped(request):
        raise Unavailable("stopped")

    async with start_cluster(tmp_path, corpus=tiny.CORPUS, grpc=False) as cluster:
        await eventually(lambda: cluster.memory[0].readiness.is_ready)
        address = await cluster.start_replica(1, 0)
        old, new = cluster.memory
        began, gate = hold(monkeypatch, new, "copy")
        cluster.gateway.cluster.meet([address])
        await began.wait()
        for _ in range(3):
            await cluster.gateway.cluster.probe()
            await asyncio.sleep(0.1)
        assert not new.readiness.is_ready

        gate.set()
        await eventually(lambda: new.readiness.is_ready)
        monkeypatch.setattr(old, "score", stopped)
        assert (await ask(cluster.api, tiny.CASES[0]["question"])).transcript == tiny.CASES[0]["transcript"]


async def test_a_memory_node_that_would_drop_stamps_is_not_used(tmp_path):
    async with start_cluster(tmp_path, replicas=2, grpc=False) as cluster:
        cluster.memory[1].readiness.epoch = 0
        status = await cluster.api.status(api.StatusRequest())
        assert ["older release" in each.problem for each in status.nodes if each.role == "memory"] == [False, True]


def test_a_node_that_no_gateway_uses_is_ready_after_a_while_and_until_one_does():
    now = 0
    readiness = Readiness(lambda: now)
    assert not readiness.is_ready
    now = ALONE_SECONDS + 1
    assert readiness.is_ready
    readiness.hear(readiness.epoch + 1)
    assert not readiness.is_ready
    readiness.hear(readiness.epoch)
    readiness.hear(0)
    assert readiness.is_ready
