"""One bank's work holds up no other's, an idle one costs nothing, and nothing is kept of one that has gone."""

import asyncio
import errno
import shutil
import threading
from collections import Counter

import pytest
import torch
from sqlalchemy import func, select

from memory_node.storage.stored import Stored
from msa_core.errors import InvalidArgument, Unavailable
from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.runtime.tasks import all_of, running
from msa_server.gateway.catalog import erasing, labels, schema
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.dialects import EVERYTHING
from prefill_node.encoding import ingest
from tests.support import tiny
from tests.support.cluster import ask, bank_status, compact, delete, eventually, put, scores, start_cluster
from tests.support.encoding import simulate_encoding

STATUS = api.StatusRequest()


async def test_a_bank_whose_encoding_is_stuck_holds_up_no_other(tmp_path, catalog, monkeypatch):
    async with start_cluster(tmp_path, catalog=catalog, grpc=False) as cluster:
        encode, stuck = cluster.prefill[0]._encode, []

        async def sticking(request):
            if len(request.passages) > 1:
                stuck.append(request.bank.uuid)
                await asyncio.Event().wait()
            return await encode(request)

        monkeypatch.setattr(cluster.prefill[0], "_encode", sticking)
        for bank in "abc":
            await put(cluster.api, tiny.CORPUS, bank=bank, background=True)
        await eventually(lambda: len(set(stuck)) == 3)
        await put(cluster.api, ["One."], bank="small")
        await delete(cluster.api, "0", bank="small")
        await compact(cluster.api, "small")
        assert (await bank_status(cluster.api, "a")).pending_passages == 40


async def test_a_backlog_keeps_every_prefill_node_busy_and_arrives_in_order(tmp_path):
    async with start_cluster(tmp_path, shards=2, replicas=2, prefill=4, kv_tokens=1024) as cluster:
        # The nodes differ, so later stretches are often ready first.
        stretches = [simulate_encoding(each, 4000 * (1 + n)) for n, each in enumerate(cluster.prefill)]
        await put(cluster.api, [" ".join(tiny.CORPUS[:9])] * 100)
        tokens = await cluster.gateway.catalog.read(lambda db: db.scalar(select(func.sum(schema.changes.c.tokens))))
        assert all(stretches) and sum(map(sum, stretches)) == tokens
        assert len(await scores(cluster.api)) == 100 and not (await bank_status(cluster.api)).lagging_replicas


async def test_on_postgresql_a_write_waits_only_for_its_own_bank_or_for_everything(postgres):
    url, inside, leave = postgres.new_database(), threading.Event(), threading.Event()
    first, second = Database(url), Database(url)
    try:
        async with running(first.write("a", lambda db: inside.set() or leave.wait())):
            await eventually(inside.is_set)
            await all_of(each.write("b", lambda db: None) for each in (first, second))
            waiting = [asyncio.create_task(second.write(scope, lambda db: None)) for scope in ("a", EVERYTHING)]
            assert not (await asyncio.wait(waiting, timeout=0.3))[0]
            leave.set()
            await asyncio.gather(*waiting)
    finally:
        leave.set()
        first.close()
        second.close()


async def test_idle_banks_are_left_alone_whatever_happens_to_another(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, grpc=False) as cluster:
        await all_of(put(cluster.api, ["One."], bank=f"idle-{n}") for n in range(40))
        idle = set(cluster.memory[0].replicas)
        compactor = cluster.gateway.models.current.keeper._compactor
        await eventually(
            lambda: all(compactor._tended.get(uuid) and compactor._tended[uuid].settled[0] for uuid in idle)
        )
        asked, open_ = Counter(), cluster.memory[0]._open
        monkeypatch.setattr(cluster.memory[0], "_open", lambda bank: asked.update([bank.uuid]) or open_(bank))
        await put(cluster.api, tiny.CORPUS, bank="busy")
        await delete(cluster.api, "1", "2", bank="busy")
        await compact(cluster.api, "busy")
        await cluster.api.delete_bank(api.DeleteBankRequest(name="busy"))
        assert len((await cluster.api.status(STATUS)).banks) == 40
        await put(cluster.api, ["Two."], bank="another")
        assert asked and not idle & asked.keys()


async def test_nothing_is_kept_of_deleted_banks_but_a_record_that_expires(tmp_path, catalog):
    def rows(db):
        tables = [table for table in schema.metadata.tables.values() if "bank" in table.c]
        return sum(db.scalar(select(func.count()).select_from(table)) for table in tables)

    def age(db):
        db.execute(
            schema.deleted_banks.update().values(erased=schema.deleted_banks.c.erased - erasing.REMEMBERED_SECONDS)
        )

    async with start_cluster(tmp_path, catalog=catalog, grpc=False) as cluster:
        gateway = cluster.gateway
        simulate_encoding(cluster.prefill[0], 1e9)
        for bank, count in (("a", 3), ("b", 2100)):
            await put(cluster.api, [("Text.", {"n": 1})] * count, bank=bank)
            await put(cluster.api, [("Text.", {"n": 2})], bank=bank)
            await gateway.catalog.write(erasing.SCOPE, age)
            await cluster.api.delete_bank(api.DeleteBankRequest(name=bank))
        assert not await gateway.catalog.read(rows) and len(await gateway.catalog.read(erasing.deleted_since, 0.0)) == 1
        indexer, keeper = gateway.models.current.indexer, gateway.models.current.keeper
        await eventually(
            lambda: (
                not (
                    indexer.states
                    or indexer._turns
                    or keeper.troubles
                    or keeper._compactor._tended
                    or cluster.memory[0].replicas
                )
            )
        )


async def test_a_peer_that_is_no_longer_called_is_forgotten_and_one_in_a_call_is_not(loaded):
    peers = Peers(idle_seconds=0)
    idle, busy, new = (member.address for member in loaded.gateway.cluster.members[1:])
    await peers.node(idle).info(node.InfoRequest())
    feed = peers.decode(new).feed(node.FeedRequest(name="kept"))
    await anext(feed)
    await peers.node(busy).info(node.InfoRequest())
    assert peers._remote.keys() == {new, busy}
    assert await peers.node(idle).info(node.InfoRequest())
    await feed.aclose()
    await peers.aclose()


@pytest.mark.parametrize("way", ["delete", "replace"])
async def test_a_huge_passage_that_has_gone_reserves_nothing(way, tmp_path, catalog):
    async with start_cluster(tmp_path, catalog=catalog, grpc=False, kv_tokens=512) as cluster:
        simulate_encoding(cluster.prefill[0], 1e9)
        await put(cluster.api, [*tiny.CORPUS, "word " * 6000], passage_tokens=0)
        with pytest.raises(InvalidArgument, match="--kv-tokens"):
            await ask(cluster.api, "Who?")
        await (delete(cluster.api, "40") if way == "delete" else put(cluster.api, {"40": "Short."}))
        assert (await ask(cluster.api, "Who?", stopping={"max_tokens": 2})).rounds


async def test_a_cached_filter_follows_each_kind_of_write_without_starting_again(tmp_path, catalog, monkeypatch):
    async with start_cluster(tmp_path, catalog=catalog, grpc=False) as cluster:
        afresh, labels_of = [], labels._labels_of
        monkeypatch.setattr(
            labels, "_labels_of", lambda *given: afresh.extend(given[:1] * (len(given) == 1)) or labels_of(*given)
        )

        async def found():
            filters = ({"team": "a"}, {"team": {"$ne": "a"}})
            return ["".join(sorted({id for id, _ in await scores(cluster.api, filter=each)})) for each in filters]

        await put(cluster.api, {"p": ("One.", {"team": "a"}), "q": ("Two. " * 30, {"team": "b"})}, passage_tokens=20)
        assert await found() == ["p", "q"]
        await put(cluster.api, {"r": ("Three. " * 30, {"team": "a"}), "s": "Four."})
        assert await found() == ["pr", "qs"]
        await put(cluster.api, {"p": ("One.", {}), "q": ("Two. " * 30, {"team": "a"}), "r": ("New.", {"team": "b"})})
        assert await found() == ["q", "prs"]
        assert len(afresh) == 2
        await put(cluster.api, {"s": ("Four.", {"team": "a"})})
        await delete(cluster.api, "q")
        await compact(cluster.api)  # The record of that change has gone.
        assert await found() == ["s", "pr"]


async def test_status_names_a_disk_that_is_full_or_refuses_writes(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with start_cluster(tmp_path, grpc=False, corpus=["One."]) as cluster:
        with monkeypatch.context() as patch:
            usage = shutil.disk_usage(tmp_path)._replace(free=4096)
            patch.setattr(shutil, "disk_usage", lambda _: usage)
            memory, catalog = (await cluster.api.status(STATUS)).warnings
            assert "memory node" in memory and "shard-0 is full" in memory and f"{tmp_path} is full" in catalog

        with monkeypatch.context() as patch:
            patch.setattr(Stored, "create", full)
            await put(cluster.api, {"a": "Two."}, background=True)

            async def is_named():
                return "No space left" in (await bank_status(cluster.api)).problem

            await eventually(is_named)

        def beyond_a_quota(db):
            db.exec_driver_sql("PRAGMA max_page_count = 1")
            try:
                db.exec_driver_sql("CREATE TABLE filler AS SELECT zeroblob(1000000)")
            finally:
                db.connection.driver_connection.execute("PRAGMA max_page_count = 1000000")

        with pytest.raises(Unavailable):
            await cluster.gateway.catalog.write("other", beyond_a_quota)
        assert "disk is full" in (await cluster.api.status(STATUS)).warnings[0]
        await put(cluster.api, ["Three."], bank="other")
        assert not (await cluster.api.status(STATUS)).warnings


async def test_a_passing_lack_of_host_memory_fails_no_passage(tmp_path, monkeypatch):
    encode, shortages = ingest.encode, [2**60]
    monkeypatch.setattr(ingest, "encode", lambda *given: torch.empty(shortages.pop()) if shortages else encode(*given))
    async with start_cluster(tmp_path, grpc=False, corpus=["One."]) as cluster:
        assert not shortages and len(await scores(cluster.api)) == 1
