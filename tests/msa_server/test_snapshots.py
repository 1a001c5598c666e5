import asyncio
import struct
from itertools import count

import pytest

from msa_core.errors import AlreadyExists, Corrupt, InvalidArgument, Mismatch
from msa_core.proto import api
from msa_core.runtime.tasks import running, stream_of
from msa_server.client.uploading import put_requests
from msa_server.gateway.api.snapshots import SnapshotCalls
from msa_server.gateway.catalog import banks, leases
from msa_server.gateway.maintenance import keeper
from msa_server.gateway.snapshots import restoring
from tests.support import tiny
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
    snapshot,
    start_cluster,
)
from tests.support.reference import assert_stored_kv_is_right
from tests.support.segments import assert_agree

CASE = tiny.CASES[12]


@pytest.mark.parametrize("kind", ["native", "adapted"])
async def test_a_restore_onto_other_shards_is_the_same_bank_and_encodes_nothing(
    kind, tmp_path, catalog, encoded, monkeypatch
):
    monkeypatch.setattr(restoring, "_BATCH_RECORDS", 2)
    model = tiny.checkpoint() if kind == "native" else tiny.ordinary(tmp_path / "model")
    paged = api.Document(id="雾\0", text="one. two.", title="T", source="s", page_starts=[0, 5], metadata={"k": [1]})

    async def state(client):
        document = await client.get_document(api.GetDocumentRequest(bank="notes", id=paged.id))
        [*hits] = await search(client, "q", bank="notes", filter={"k": 1})
        for hit in hits:
            hit.score = 0
        answer = await ask(client, CASE["question"], bank="notes", stopping={"max_tokens": 20})
        return document, hits, answer.transcript, list((await listed(client, "notes")).items())

    async with start_cluster(tmp_path / "a", model, shards=2) as cluster:
        await put(cluster.api, tiny.CORPUS, "notes", passage_tokens=32)
        await cluster.api.put_documents(stream_of(put_requests("notes", [paged])))
        await delete(cluster.api, "3", bank="notes")
        data, old = await snapshot(cluster.api, "notes"), await bank_status(cluster.api, "notes")
        expected, before = await state(cluster.api), await scores(cluster.api, bank="notes")
    encoded.clear()
    async with start_cluster(tmp_path / "b", model, catalog=catalog, shards=3, replicas=2) as cluster:
        new = await restore(cluster.api, data)
        assert (new.settings, new.router, new.passages) == (old.settings, old.router, old.passages)
        assert new.uuid != old.uuid and not encoded and await state(cluster.api) == expected
        assert await scores(cluster.api, bank="notes") == pytest.approx(before, abs=1e-4)
        await compact(cluster.api, "notes")  # Or the background could be merging the files as they are read.
        assert_agree(tmp_path.glob("b/memory/*"), {number for _, number in before})
        await put(cluster.api, {"0": "later"}, "notes")
        assert ("0", max(number for _, number in before) + 1) in await scores(cluster.api, bank="notes")
        assert list(await listed(cluster.api, "notes"))[-1] == "0"


async def test_a_snapshot_is_of_one_moment_while_writes_and_purges_go_on(stocked):
    client, turns = stocked.api, count()

    async def keep_writing():
        for turn in turns:
            await put(client, dict.fromkeys("abc", f"{turn} {tiny.CORPUS[22]}"), "busy", passage_tokens=32)
            if turn % 3 == 2:
                await compact(client, "busy")

    await put(client, {"still": "unchanging"}, "busy", passage_tokens=32)
    async with running(keep_writing()) as writing:
        taken = [await asyncio.sleep(0.15) or await snapshot(client, "busy") for _ in range(6)]
        assert not writing.done()
    seen = set()
    for data in taken:
        await restore(client, data, name="copy", replace=True)
        documents, hits = await listed(client, "copy"), await search(client, "q", bank="copy", limit=100)
        moment = {text for id, text in documents.items() if id != "still"}
        assert len(moment) <= 1
        assert {
            id: "".join(h.text for h in sorted(hits, key=lambda h: h.number) if h.id == id) for id in documents
        } == documents
        seen |= moment
    assert len(seen) > 1


async def test_what_was_stored_but_not_yet_encoded_is_encoded_by_the_restore(tmp_path, monkeypatch, encoded):
    async with start_cluster(tmp_path / "a", grpc=False, corpus=tiny.CORPUS[:30]) as cluster:
        hold(monkeypatch, cluster.prefill[0], "encode")
        await put(cluster.api, tiny.CORPUS, background=True)
        data = await snapshot(cluster.api)
    async with start_cluster(tmp_path / "b", shards=2, grpc=False) as cluster:
        assert (await restore(cluster.api, data)).pending_passages == 0 and len(encoded) == 40
        await assert_stored_kv_is_right(cluster, CASE)


async def test_a_bank_is_replaced_only_when_told_and_only_by_a_whole_snapshot(tmp_path, catalog):
    async with start_cluster(tmp_path, catalog=catalog, corpus=tiny.CORPUS[:4]) as cluster:
        client, data = cluster.api, await snapshot(cluster.api)
        await put(client, {"later": "text"})
        with pytest.raises(AlreadyExists, match="'default' holds documents"):
            await restore(client, data)
        cuts = [data[:size] for size in (16, 20, 100, len(data) // 2, len(data) - 12, len(data) - 1)]
        flips = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in (16, 21, 40, 400, len(data) - 40)]
        for damaged in (*cuts, *flips, data + data):
            with pytest.raises(Corrupt, match="snapshot"):
                await restore(client, damaged, replace=True)
        for other, error, cause in (
            (b"", InvalidArgument, "isn't a snapshot"),
            (data[:12] + struct.pack("<I", 99) + data[16:], Mismatch, "format 99"),
        ):
            with pytest.raises(error, match=cause):
                await restore(client, other, replace=True)
        assert len(await scores(client)) == 5 and len(await cluster.gateway.catalog.read(banks.every)) == 1

        uuid = (await restore(client, data, replace=True)).uuid
        assert len(await scores(client)) == 4 and [path.name for path in tmp_path.glob("memory/*/*/*/")] == [uuid]
    async with start_cluster(tmp_path / "other", tiny.variant(tmp_path / "model", rope_theta=1e4)) as cluster:
        with pytest.raises(Mismatch, match=r"doesn't match the snapshot.*config"):
            await restore(cluster.api, data)


async def test_a_restore_whose_gateway_died_is_cleared_away_by_another(tmp_path, catalog, monkeypatch):
    async def dying():
        yield api.RestoreBankRequest(name="half", data=data[:-20])
        raise asyncio.CancelledError

    async def only_one():
        return len(await cluster.gateway.catalog.read(banks.every)) == 1

    async with start_cluster(tmp_path, catalog=catalog, corpus=tiny.CORPUS[:4]) as cluster:
        data = await snapshot(cluster.api)
        monkeypatch.setattr(leases, "SECONDS", 0.5)
        monkeypatch.setattr(SnapshotCalls, "_abandon", lambda *_: asyncio.sleep(0))
        with pytest.raises(asyncio.CancelledError):
            await cluster.gateway.restore_bank(dying())
        assert not await only_one() and len((await cluster.api.list_banks(api.ListBanksRequest())).banks) == 1
        monkeypatch.setattr(keeper, "GRACE_SECONDS", 0.0)
        await eventually(only_one)
