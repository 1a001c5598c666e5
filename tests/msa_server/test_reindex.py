import asyncio
from itertools import count

import pytest

from msa_core.errors import InvalidArgument, Mismatch, NotFound
from msa_core.proto import api
from msa_core.runtime.tasks import running
from msa_server.gateway.catalog import banks, listing
from msa_server.gateway.maintenance import keeper
from tests.support import tiny
from tests.support.cluster import (
    ask,
    bank_status,
    delete,
    eventually,
    hold,
    listed,
    put,
    reindex,
    scores,
    search,
    start_cluster,
)

CASE = tiny.CASES[12]


async def test_it_changes_the_router_and_leaves_nothing_of_the_old_bank(tmp_path, catalog):
    model, corpus = tiny.ordinary(tmp_path / "model"), [(text, {"n": n}) for n, text in enumerate(tiny.CORPUS)]
    async with start_cluster(tmp_path, model, catalog=catalog, shards=2, corpus=corpus[:2]) as cluster:
        await put(cluster.api, corpus)
        old = await bank_status(cluster.api)
        new = await reindex(cluster.api, settings={"encoder": "none"})
        assert new.uuid != old.uuid and old.router and not new.router and new.settings.encoder == "none"
        assert (await search(cluster.api, tiny.CORPUS[27], filter={"n": {"$gt": 20}}))[0].id == "27"
        assert {path.name for path in tmp_path.glob("memory/*/*/*/")} == {new.uuid}
        assert (await put(cluster.api, corpus)).unchanged == 40


async def test_each_acknowledged_write_stays_visible_across_the_switch(tmp_path, catalog, monkeypatch):
    monkeypatch.setattr(listing, "_PAGE_DOCUMENTS", 7)
    async with start_cluster(tmp_path, catalog=catalog, shards=2, corpus=tiny.CORPUS) as cluster:
        client, expected, turns = cluster.api, dict(enumerate(tiny.CORPUS)), count()
        expected, old = {str(id): text for id, text in expected.items()}, await bank_status(client)

        async def write():
            turn = next(turns)
            if turn % 3 == 2 and (id := str(turn % 40)) in expected:
                await delete(client, id)
                del expected[id]
            else:
                expected[str(turn % 50)] = f"turn {turn}"
                await put(client, {turn % 50: f"turn {turn}"})
            hits = sorted(await search(client, "q", limit=1000), key=lambda hit: hit.number)
            assert {id: "".join(h.text for h in hits if h.id == id) for id in {h.id for h in hits}} == expected

        for tokens in (16, 24, 32):
            async with running(reindex(client, settings={"passage_tokens": tokens})) as reindexing:
                while not reindexing.done():
                    await write()
                assert reindexing.result().settings.passage_tokens == tokens
        assert next(turns) > 5 and await listed(client) == expected and (await bank_status(client)).uuid != old.uuid


async def test_a_stream_and_an_answer_that_span_the_switch_go_on(tmp_path, catalog):
    async def requests():
        yield api.PutDocumentsRequest(documents=[api.Document(id="before", text="a")])
        await reindex(cluster.api, settings={"passage_tokens": 8})
        yield api.PutDocumentsRequest(documents=[api.Document(id="after", text=tiny.CORPUS[22])])

    async with start_cluster(tmp_path, catalog=catalog, grpc=False, corpus=tiny.CORPUS) as cluster:
        events = cluster.api.ask(api.AskRequest(question=CASE["question"]))
        await anext(events)
        await cluster.api.put_documents(requests())
        ids = [id for id, _ in await scores(cluster.api)]
        assert "before" in ids and ids.count("after") > 3
        assert [event async for event in events][-1].answer.transcript == CASE["transcript"]


async def test_another_model_takes_over_a_bank_and_resumes_after_a_restart(tmp_path, catalog, monkeypatch):
    monkeypatch.setattr(keeper, "GRACE_SECONDS", 0.0)
    async with start_cluster(tmp_path, tiny.ordinary(tmp_path / "model"), catalog=catalog, corpus=tiny.CORPUS):
        pass
    async with start_cluster(tmp_path, catalog=catalog, grpc=False, other_models=True) as cluster:
        for call in (search(cluster.api, "q"), put(cluster.api, ["a"])):
            with pytest.raises(Mismatch, match="msa reindex"):
                await call
        began, _ = hold(monkeypatch, cluster.prefill[0], "encode")
        await reindex(cluster.api, background=True)
        await began.wait()
        status = await bank_status(cluster.api)
        assert status.needs_reindex and status.progress.stage == "reindexing"

    async def done():
        [*every] = await cluster.gateway.catalog.read(banks.every)
        return len(every) == 1 and not (await bank_status(cluster.api)).needs_reindex

    async with start_cluster(tmp_path, catalog=catalog, other_models=True) as cluster:
        await eventually(done)
    async with start_cluster(tmp_path, catalog=catalog) as cluster:
        assert (await ask(cluster.api, CASE["question"])).transcript == CASE["transcript"]


async def test_one_that_is_cancelled_or_cannot_succeed_leaves_the_bank_as_it_was(tmp_path, catalog, monkeypatch):
    model = tiny.variant(tmp_path / "model", max_position_embeddings=256)
    async with start_cluster(tmp_path, model, catalog=catalog, grpc=False, corpus=["z " * 400]) as cluster:
        client, before = cluster.api, await scores(cluster.api)
        with pytest.raises(InvalidArgument, match="can't reindex: the document '0' has a passage"):
            await reindex(client, settings={"passage_tokens": 0})
        with pytest.raises(NotFound, match="isn't being reindexed"):
            await reindex(client, cancel=True)

        began, gate = hold(monkeypatch, cluster.prefill[0], "encode")
        waiting = asyncio.create_task(reindex(client))
        await began.wait()
        await reindex(client, cancel=True)
        with pytest.raises(NotFound, match="was cancelled"):
            await waiting
        gate.set()
        assert await scores(client) == before and len(await cluster.gateway.catalog.read(banks.every)) == 1
