import asyncio

import pytest

from msa_core.errors import Mismatch, NotFound
from msa_core.proto import api
from msa_core.runtime.tasks import stream_of
from msa_server.client.uploading import put_requests
from tests.support import tiny
from tests.support.cluster import ask, eventually, put, search, start_cluster


async def create(client, name, **settings):
    return (await client.create_bank(api.CreateBankRequest(name=name, settings=settings))).bank


async def test_settings_can_change_only_until_a_bank_has_held_a_document(stocked):
    await create(stocked.api, "settled", passage_tokens=5)
    assert (await create(stocked.api, "settled", passage_tokens=9)).settings.passage_tokens == 9
    await put(stocked.api, ["a"], "settled")
    assert (await create(stocked.api, "settled", passage_tokens=9)).documents == 1
    with pytest.raises(Mismatch, match="passage_tokens = 9"):
        await create(stocked.api, "settled", passage_tokens=5)


async def test_a_deleted_bank_is_erased_even_from_a_replica_that_was_away(tmp_path, catalog):
    async with start_cluster(tmp_path, catalog=catalog, shards=2, replicas=2, corpus=tiny.CORPUS) as cluster:
        await put(cluster.api, ["old one", "old two"], "brief")
        old = (await create(cluster.api, "brief")).uuid
    async with start_cluster(tmp_path, catalog=catalog, shards=2) as cluster:
        await cluster.api.delete_bank(api.DeleteBankRequest(name="brief"))
        assert {path.parts[-3] for path in tmp_path.rglob(old)} == {"replica-1"}
        with pytest.raises(NotFound, match="no bank 'brief'"):
            await search(cluster.api, "old", bank="brief")
        await put(cluster.api, ["new"], "brief")
        assert [(hit.number, hit.text) for hit in await search(cluster.api, "old", bank="brief")] == [(0, "new")]
    async with start_cluster(tmp_path, catalog=catalog, shards=2, replicas=2) as cluster:
        await eventually(lambda: not list(tmp_path.glob(f"memory/*/*/{old}")))
        assert (await ask(cluster.api, tiny.CASES[0]["question"])).transcript == tiny.CASES[0]["transcript"]


async def test_a_write_that_its_banks_deletion_overtakes_fails_and_leaves_nothing(tmp_path, catalog, monkeypatch):
    async with start_cluster(tmp_path, catalog=catalog, grpc=False) as cluster:
        began, gate, landed, encode = asyncio.Event(), asyncio.Event(), asyncio.Event(), cluster.prefill[0].encode

        async def held(request):
            began.set()
            await gate.wait()
            response = await encode(request)
            landed.set()
            return response

        monkeypatch.setattr(cluster.prefill[0], "encode", held)
        writing = asyncio.create_task(put(cluster.api, ["a"], "brief"))
        await began.wait()
        await cluster.api.delete_bank(api.DeleteBankRequest(name="brief"))
        with pytest.raises(NotFound, match="deleted meanwhile"):
            await writing
        gate.set()
        await landed.wait()
        await eventually(lambda: not list(tmp_path.glob("memory/*/*/*/")))


async def test_a_stream_never_continues_into_a_new_bank_of_the_same_name(stocked):
    async def requests():
        async for request in stream_of(put_requests("reborn", [api.Document(id="a", text="a")])):
            yield request
        await stocked.gateway.delete_bank(api.DeleteBankRequest(name="reborn"))
        await create(stocked.gateway, "reborn")
        yield api.PutDocumentsRequest(documents=[api.Document(id="b", text="b")])

    with pytest.raises(NotFound, match="deleted meanwhile"):
        await stocked.gateway.put_documents(requests())
    assert (await create(stocked.api, "reborn")).documents == 0
