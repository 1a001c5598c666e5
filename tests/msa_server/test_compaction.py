"""Merging segments, and purging what was deleted."""

import asyncio
import contextlib
import shutil
import sqlite3

import pytest
from sqlalchemy import select

from memory_node.storage import replica as replica_module
from memory_node.storage.segment import map_segment
from msa_core.errors import Unavailable
from msa_core.proto import api
from msa_server.gateway.answering.question import Question
from msa_server.gateway.catalog import banks, deleting, schema
from msa_server.gateway.maintenance import compactor, keeper
from tests.support import tiny
from tests.support.cluster import ask, compact, delete, eventually, put, scores, start_cluster
from tests.support.reference import assert_stored_kv_is_right
from tests.support.segments import segments
from tests.support.steps import open_strategy

CASE = tiny.CASES[0]
SECRET = "xyzzy-plugh"


def stored_numbers(folder):
    return {addition.number for path in segments(folder) for addition in map_segment(path).additions}


def files_with_secret(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def every_row(db):
    return repr([db.execute(select(table)).all() for table in schema.metadata.tables.values()])


async def test_compaction_leaves_no_trace_of_a_deleted_or_replaced_document(tmp_path, catalog, encoded):
    async with start_cluster(tmp_path, catalog=catalog, shards=2, replicas=2, corpus=tiny.CORPUS) as cluster:
        await put(
            cluster.api, {f"id-{SECRET}": (f"{SECRET} " * 900, {SECRET: SECRET}), "kept": (SECRET, {"k": SECRET})}
        )
        await put(cluster.api, {"kept": "harmless"})
        await delete(cluster.api, f"id-{SECRET}")
        before, encodings = await scores(cluster.api), len(encoded)
        assert SECRET in await cluster.gateway.catalog.read(every_row)

        outcome = await compact(cluster.api)
        assert SECRET not in await cluster.gateway.catalog.read(every_row)
        assert not files_with_secret(tmp_path)
        assert stored_numbers(tmp_path) == {number for _, number in before}
        assert outcome.bytes == sum(path.stat().st_size for path in segments(tmp_path))
        assert await scores(cluster.api) == pytest.approx(before, abs=1e-5)
        keys = [replica.shard._keys.nbytes for memory in cluster.memory for replica in memory.replicas.values()]
    async with start_cluster(tmp_path, catalog=catalog, shards=2, replicas=2, corpus=tiny.CORPUS) as cluster:
        assert await scores(cluster.api) == pytest.approx(before, abs=1e-5) and len(encoded) == encodings
        assert keys == [replica.shard._keys.nbytes for memory in cluster.memory for replica in memory.replicas.values()]


@pytest.mark.parametrize("removal", ["deleted", "replaced"])
async def test_compaction_covers_a_removal_that_is_written_but_not_yet_visible(removal, tmp_path, catalog):
    async with start_cluster(tmp_path, catalog=catalog, corpus=[SECRET, "harmless"], grpc=False) as cluster:
        database = cluster.gateway.catalog
        if removal == "deleted":
            await database.write("default", deleting.by_ids, await database.read(banks.get, "default"), ["0"])
        else:
            await put(cluster.api, {"0": "harmless " * 900}, background=True)
        await compact(cluster.api)
        assert SECRET not in await database.read(every_row) and not files_with_secret(tmp_path)


@pytest.mark.parametrize("erasure", ["compact", "delete the bank"])
async def test_erasing_outlasts_a_long_reader_of_the_catalog(erasure, tmp_path):
    async with start_cluster(tmp_path, corpus=[SECRET], grpc=False) as cluster:
        with contextlib.closing(sqlite3.connect(cluster.gateway.catalog.name)) as reader:
            reader.executescript("BEGIN; SELECT count(*) FROM passages")
            if erasure == "compact":
                await delete(cluster.api, "0")
                erasing = asyncio.create_task(compact(cluster.api))
            else:
                erasing = asyncio.create_task(cluster.api.delete_bank(api.DeleteBankRequest(name="default")))
            await asyncio.wait([erasing], timeout=5 if erasure == "compact" else 2)
            assert not erasing.done()
        await erasing
        assert not files_with_secret(tmp_path)


async def test_the_background_merges_and_purges_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "GRACE_SECONDS", 0.0)
    monkeypatch.setattr(compactor, "THOROUGH_SECONDS", 3)
    async with start_cluster(tmp_path, grpc=False) as cluster:
        for id, text in enumerate([*tiny.CORPUS, "brief"]):
            await put(cluster.api, {id: text})
        await eventually(lambda: len(segments(tmp_path)) < 16)
        await delete(cluster.api, "40")

        def purged():
            with contextlib.suppress(FileNotFoundError):
                return stored_numbers(tmp_path) == set(range(40))

        await eventually(purged)
        await assert_stored_kv_is_right(cluster, CASE)


@pytest.mark.parametrize("reader", ["the same gateway", "another gateway"])
async def test_a_running_request_keeps_what_it_reads_from_being_purged(reader, tmp_path, catalog, monkeypatch):
    monkeypatch.setattr(keeper, "HURRIED_GRACE_SECONDS", 1.0 if reader == "another gateway" else 0.0)
    async with (
        start_cluster(tmp_path, catalog=catalog, corpus=["a", "b"]) as cluster,
        cluster.another_gateway() as other,
    ):
        gateway = other if reader == "another gateway" else cluster.gateway
        strategy = await open_strategy(gateway)
        with strategy.view.pinned():
            await delete(cluster.api, "0")
            compacting = asyncio.create_task(compact(cluster.api))
            await asyncio.sleep(keeper.HURRIED_GRACE_SECONDS + 0.5)
            assert not compacting.done() and len((await strategy.search(Question("q"), 9)).hits) == 2
            assert len(await strategy.view.passages([0, 1])) == 2
        await compacting
        with pytest.raises(Unavailable, match="has purged version 2"):
            await strategy.search(Question("q"), 9)


async def test_an_answer_under_way_is_unchanged_by_a_purge(tmp_path):
    async with start_cluster(tmp_path, grpc=False, corpus=tiny.CORPUS) as cluster:
        events = cluster.api.ask(api.AskRequest(question=CASE["question"]))
        await anext(events)
        await delete(cluster.api, *map(str, range(40)))
        compacting = asyncio.create_task(compact(cluster.api))
        await asyncio.sleep(0.3)
        assert [event async for event in events][-1].answer.transcript == CASE["transcript"]
        await compacting
        assert not stored_numbers(tmp_path)


@pytest.mark.parametrize("deleted", [0, 1, 2])
async def test_a_compaction_that_dies_among_its_deletions_loses_and_revives_nothing(deleted, tmp_path, monkeypatch):
    def dying(paths):
        unlink(paths[:deleted])
        shutil.copytree(tmp_path / "memory", tmp_path / f"crash-{len(list(tmp_path.glob('crash-*')))}")
        unlink(paths)

    unlink = replica_module._delete
    monkeypatch.setattr(replica_module, "_delete", dying)
    async with start_cluster(tmp_path, grpc=False, corpus=tiny.CORPUS) as cluster:
        for id in range(9):
            await delete(cluster.api, str(id))
        await compact(cluster.api)
        expected = await scores(cluster.api)
    monkeypatch.undo()
    crashes = list(tmp_path.glob("crash-*"))
    assert len(crashes) > 1
    for crash in crashes:
        shutil.rmtree(tmp_path / "memory")
        crash.rename(tmp_path / "memory")
        async with start_cluster(tmp_path, grpc=False) as cluster:
            await put(cluster.api, {})
            assert await scores(cluster.api) == pytest.approx(expected, abs=1e-5)


async def test_a_gateway_that_stops_finishes_a_purge_that_the_catalog_has_done(tmp_path):
    async def purged():
        bank = await gateway.catalog.read(banks.get, "default")
        return bank.horizon == bank.version

    async with start_cluster(tmp_path, corpus=tiny.CORPUS, grpc=False, one_engine=True) as cluster:
        gateway, pool = cluster.gateway, cluster.decode[0].engine.core.scheduler.pool
        await ask(cluster.api, CASE["question"])
        await delete(cluster.api, "0")
        await gateway.models.current.keeper.until(purged, "can't purge")
        await gateway.purge_before_stopping()
        assert 0 not in stored_numbers(tmp_path) and not pool.cached
