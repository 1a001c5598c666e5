"""The catalog's formats, and several gateways on one."""

import asyncio
import contextlib
import shutil

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from msa_core.errors import InvalidArgument, Mismatch, NotFound, Unavailable
from msa_core.proto import api
from msa_server.gateway.catalog import leases, schema
from msa_server.gateway.catalog.database import Database
from tests.support import stored, tiny
from tests.support.cluster import (
    ask,
    bank_status,
    compact,
    delete,
    eventually,
    hold,
    listed,
    put,
    restore,
    scores,
    search,
    start_cluster,
)
from tests.support.segments import assert_agree

STORED = sorted(path.name for path in stored.ROOT.iterdir() if path.is_dir())


def differences(db):
    return compare_metadata(MigrationContext.configure(db), schema.metadata)


async def test_the_migrations_give_todays_schema(tmp_path, catalog):
    with contextlib.closing(Database(catalog or tmp_path / "catalog")) as database:
        assert await database.read(differences) == []


@pytest.mark.parametrize("name", STORED)
async def test_a_bank_stored_in_any_format_opens_whole_and_can_be_changed(name, tmp_path, encoded):
    data = shutil.copytree(stored.ROOT / name, tmp_path / name)
    async with start_cluster(data, stored.checkpoint(name, tmp_path), shards=None) as cluster:
        await cluster.gateway.await_shards()
        assert bool(encoded) == (name in stored.FITTED)
        encoded.clear()
        await stored.assert_holds(cluster.api, data)
        assert await cluster.gateway.catalog.read(differences) == []
        await compact(cluster.api)
        await cluster.api.drain_shard(api.DrainShardRequest(shard=0))
        await stored.assert_holds(cluster.api, data)
        status, documents = await bank_status(cluster.api), await listed(cluster.api)
        assert (status.documents, status.passages) == (len(documents), len(await scores(cluster.api)))
        await put(cluster.api, {"3": (documents["3"], {"new": True})})
        assert {hit.id for hit in await search(cluster.api, "q", filter={"new": True})} == {"3"} and not encoded


async def test_a_bank_adapted_on_a_native_checkpoint_answers_and_reindexes_to_native(tmp_path):
    name = stored.ADAPTED_ON_NATIVE[-1]
    data = shutil.copytree(stored.ROOT / name, tmp_path / name)
    shutil.rmtree(data / "memory")
    async with start_cluster(data, stored.checkpoint(name, tmp_path), shards=None) as cluster:
        await put(cluster.api, {"new": tiny.CORPUS[0]})
        await delete(cluster.api, "new")
        await stored.assert_holds(cluster.api, data)
        answer = await ask(cluster.api, stored.QUESTION, stopping={"max_tokens": 4}, decoding={"thinking_budget": 1})
        assert "Based on the text above" in answer.transcript and "msa reindex" in answer.notices[0]

        reindexed = await cluster.api.reindex_bank(api.ReindexBankRequest())
        answer = await ask(cluster.api, stored.QUESTION, stopping={"max_tokens": 4})
        assert not reindexed.bank.router and not answer.notices
        assert "historical document information" in answer.transcript


@pytest.mark.parametrize("name", [name for name in STORED if (stored.ROOT / name / "bank.snapshot").exists()])
async def test_a_snapshot_in_any_format_is_restored(name, tmp_path, catalog, encoded):
    async with start_cluster(tmp_path, stored.checkpoint(name, tmp_path), catalog=catalog) as cluster:
        await restore(cluster.api, (stored.ROOT / name / "bank.snapshot").read_bytes())
        await stored.assert_holds(cluster.api, stored.ROOT / name)
        assert {hit.id for hit in await search(cluster.api, "q", filter={"n": 3})} == {"3"}
        assert bool(encoded) == (name in stored.FITTED)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE format_version SET version = 99", "format 99"),
        ("UPDATE format_version SET version = 1", "format 1"),
        ("DROP TABLE format_version", "isn't a catalog"),
    ],
)
async def test_a_later_format_or_a_strangers_database_is_refused(statement, cause, tmp_path, catalog):
    with contextlib.closing(Database(catalog or tmp_path / "catalog")) as database:
        await database.write("any", lambda db: db.exec_driver_sql(statement))
    with pytest.raises(Mismatch, match=cause):
        Database(catalog or tmp_path / "catalog")


def test_an_error_about_a_catalog_keeps_its_password_out(postgres):
    missing = postgres.new_database().replace("msa@", "msa:hunter2@") + "_missing?password=hunter2"
    for url, error in (
        (missing, Unavailable),
        ("mysql://a:hunter2@b/c", InvalidArgument),
        ("hunter2", InvalidArgument),
    ):
        with pytest.raises(error, match="catalog") as caught:
            Database(url)
        assert "hunter2" not in str(caught.value)


async def test_two_gateways_write_at_once_and_each_sees_all_that_either_acknowledged(tmp_path, catalog):
    async def write(client, reader, name):
        for turn in range(12):
            await put(
                client, {f"{name}-{turn}": tiny.CORPUS[turn], "shared": f"{name} {turn} {tiny.CORPUS[22]}"}, "new"
            )
            assert f"{name}-{turn}" in {id for id, _ in await scores(reader, bank="new")}

    async with (
        start_cluster(tmp_path, catalog=catalog, shards=2, replicas=2) as cluster,
        cluster.another_gateway() as other,
    ):
        await asyncio.gather(write(cluster.api, other, "a"), write(other, cluster.api, "b"))
        hits, documents = await search(other, "q", bank="new", limit=100), await listed(cluster.api, "new")
        assert sorted((hit.id, hit.text) for hit in hits) == sorted(documents.items()) and len(hits) == 25
        assert max(hit.number for hit in hits) == 47
        await eventually(lambda: len({r.shard.position for m in cluster.memory for r in m.replicas.values()}) == 1)
    assert_agree(tmp_path.glob("memory/*"), {hit.number for hit in hits})


async def test_one_gateway_encodes_a_backlog_and_another_takes_over_when_it_stops(
    tmp_path, catalog, encoded, monkeypatch
):
    texts = [f"{i} {tiny.CORPUS[22]}" for i in range(150)]
    async with start_cluster(tmp_path, catalog=catalog, grpc=False) as cluster:
        async with cluster.another_gateway() as other:
            await asyncio.gather(put(other, texts, "both"), put(cluster.api, texts, "both"))
            assert len(encoded) < 1.9 * len(texts)

            monkeypatch.setattr(leases, "SECONDS", 0.5)
            monkeypatch.setattr(other._presence, "leave", lambda: asyncio.sleep(0))
            began, gate = hold(monkeypatch, cluster.prefill[0], "encode")
            other.models.current.indexer._steps._feeder._pipeline.stretch_chunks = 256
            await put(other, texts, "orphaned", background=True)
            await began.wait()
        gate.set()
        await put(cluster.api, {}, "orphaned")
        assert len(await scores(cluster.api, bank="orphaned")) == len(texts)


async def test_a_write_hears_that_another_gateway_deleted_its_bank(tmp_path, catalog, monkeypatch):
    async with start_cluster(tmp_path, catalog=catalog, grpc=False) as cluster, cluster.another_gateway() as other:
        began, gate = hold(monkeypatch, cluster.prefill[0], "encode")
        writing = asyncio.create_task(put(cluster.api, ["a"], "brief"))
        await began.wait()
        await other.delete_bank(api.DeleteBankRequest(name="brief"))
        gate.set()
        with pytest.raises(NotFound, match="deleted meanwhile"):
            await writing
