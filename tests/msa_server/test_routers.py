"""Tuning a bank's router, saving it and using it again."""

import asyncio
import json

import pytest

from msa_core.checkpoint.router_file import stamped
from msa_core.errors import Corrupt, InvalidArgument, Mismatch, NotFound
from msa_core.proto import api
from msa_core.runtime.tasks import stream_of
from msa_server.gateway.banks import routers
from msa_server.gateway.catalog import banks, log
from msa_server.gateway.indexing import samples
from tests.support import tiny
from tests.support.cluster import ask, bank_status, hold, put, scores, search, start_cluster
from tests.support.command import msa, msa_json
from tests.support.files import write

POOR = {"router_layers": [3], "router_head_dim": 24}
LABELLED = [{"question": f"Is it so that {text}", "relevant": [str(n)]} for n, text in enumerate(tiny.CORPUS[:24])]


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routers")
    async with start_cluster(folder, tiny.ordinary(folder / "model"), shards=2, corpus=tiny.CORPUS) as cluster:
        yield cluster


async def adapt(client, name, **fields):
    return await client.adapt_bank(api.AdaptBankRequest(name=name, **fields))


async def exported(client, name=""):
    return b"".join([piece.data async for piece in client.export_router(api.ExportRouterRequest(name=name))])


async def imported(client, name, data):
    pieces = [api.ImportRouterRequest(name=name, data=data[:100]), api.ImportRouterRequest(data=data[100:])]
    return (await client.import_router(stream_of(pieces))).bank


async def test_a_better_router_takes_over_while_the_bank_answers_and_a_worse_one_does_not(cluster, monkeypatch):
    await put(cluster.api, tiny.CORPUS, "poor", **POOR)
    before, old = await scores(cluster.api, bank="poor"), await bank_status(cluster.api, "poor")
    began, gate = hold(monkeypatch, cluster.gateway.nodes, "encode")
    adapting = asyncio.create_task(adapt(cluster.api, "poor", train=True))
    await asyncio.wait_for(began.wait(), 60)
    assert await scores(cluster.api, bank="poor") == pytest.approx(before, abs=1e-4)
    gate.set()
    response = await adapting

    [kept] = [trial for trial in response.trials if trial.kept]
    assert [trial.name for trial in response.trials] == ["current", "fitted", "trained"]
    assert kept.mrr == max(trial.mrr for trial in response.trials) > response.trials[0].mrr
    assert response.bank.settings.router_layers == kept.layers and max(kept.layers) <= 2
    assert response.bank.router != old.router and response.bank.documents == old.documents

    again = await adapt(cluster.api, "poor", layers=[3])
    assert [trial.kept for trial in again.trials] == [True, False] and again.bank.uuid == response.bank.uuid
    assert again.trials[0].mrr == pytest.approx(kept.mrr)


@pytest.mark.parametrize("kind", ["whole", "part", "labelled"])
async def test_what_is_measured_on_is_not_learnt(cluster, kind):
    gateway = cluster.gateway
    bank = await gateway.catalog.read(banks.get, "default")
    sample = await gateway.catalog.read(log.sample, bank, 1 << 20)
    labelled = [api.LabelledQuestion(**case) for case in LABELLED if kind == "labelled"]
    documents = {passage.document_id: [passage] for passage in sample if labelled}
    request = samples.tune_request(
        bank, sample[: 30 if kind == "part" else None], labelled, documents, gateway.model.templates
    )
    lessons, tests = ([e for e in request.sample.examples if e.held_out == held] for held in (False, True))
    assert lessons and tests and not {tuple(e.token_ids) for e in lessons} & {tuple(e.token_ids) for e in tests}
    assert {example.labelled for example in tests} == {bool(labelled)}
    taught = len(request.sample.passages) - request.held_out_passages
    assert {e.relevant[0].indices[0] >= taught for e in tests} == {kind == "part"}
    assert all(e.relevant[0].indices[0] < taught for e in lessons)


async def test_an_outgrown_router_is_reported_until_the_bank_is_adapted(cluster, monkeypatch):
    monkeypatch.setattr(routers, "_SMALL_CHUNKS", 1)
    await put(cluster.api, tiny.CORPUS[:2], "grown")
    await put(cluster.api, tiny.CORPUS[:6], "grown")
    assert not (await bank_status(cluster.api, "grown")).router_outgrown
    assert not (await adapt(cluster.api, "grown")).trials
    await put(cluster.api, tiny.CORPUS, "grown")
    assert (await bank_status(cluster.api, "grown")).router_outgrown
    assert "outgrown" in (await ask(cluster.api, "comet", bank="grown", stopping={"max_tokens": 1})).notices[0]
    assert not (await adapt(cluster.api, "grown")).bank.router_outgrown


async def test_an_outgrown_router_that_still_wins_is_cleared_without_encoding(cluster, monkeypatch):
    monkeypatch.setattr(routers, "_SMALL_CHUNKS", 1)
    await imported(cluster.api, "proven", stamped(await exported(cluster.api), "", 1))
    await put(cluster.api, tiny.CORPUS, "proven")
    old, before = await bank_status(cluster.api, "proven"), await scores(cluster.api, bank="proven")
    new = (await adapt(cluster.api, "proven", layers=[3])).bank
    assert old.router_outgrown and not new.router_outgrown and new.uuid == old.uuid
    assert await scores(cluster.api, bank="proven") == pytest.approx(before, abs=1e-4)


@pytest.mark.parametrize("loaded_first", [False, True])
async def test_a_saved_router_ranks_the_same_in_another_bank(cluster, loaded_first):
    name = f"copy-{loaded_first}"
    if loaded_first:
        await put(cluster.api, tiny.CORPUS, name, **POOR)
    bank = await imported(cluster.api, name, await exported(cluster.api))
    await put(cluster.api, tiny.CORPUS, name)
    assert bank.router == (await bank_status(cluster.api)).router
    assert await scores(cluster.api, bank=name) == pytest.approx(await scores(cluster.api), abs=1e-4)


async def test_what_cannot_be_done_says_why_and_changes_nothing(cluster, loaded):
    data, before = await exported(cluster.api), await cluster.api.list_banks(api.ListBanksRequest())
    for call, error, cause in (
        (imported(cluster.api, "new", data[:-9]), Corrupt, "damaged"),
        (imported(cluster.api, "default", b"text"), Corrupt, "isn't a router"),
        (imported(cluster.api, "new", stamped(data, "other", 1)), Mismatch, "another model"),
        (adapt(cluster.api, "", questions=LABELLED[:9]), InvalidArgument, "needs 10"),
        (adapt(cluster.api, "", max_layer=4), InvalidArgument, "between 0 and 3"),
        (adapt(cluster.api, "nope"), NotFound, "no bank"),
        (adapt(loaded.api, ""), InvalidArgument, "native"),
        (search(loaded.api, "q", routing={"rerank": True}), InvalidArgument, "native"),
    ):
        with pytest.raises(error, match=cause):
            await call
    assert await cluster.api.list_banks(api.ListBanksRequest()) == before


async def test_the_command_trains_on_questions_saves_and_reuses(cluster, tmp_path):
    server, saved = ("--server", cluster.address), tmp_path / "saved.router"
    questions = write(tmp_path / "q.json", json.dumps([*LABELLED, {"question": "q", "relevant": ["gone"]}]))
    result = await asyncio.to_thread(
        msa, "adapt", *server, "--bank=taught", tiny.CORPUS_FILE, "--questions", questions, "--save", saved
    )
    assert "on 6 held-out questions" in result.stdout and "kept" in result.stdout and "1 question left" in result.stderr
    [bank] = await asyncio.to_thread(msa_json, "adapt", *server, "--bank=reused", tiny.CORPUS_FILE, "--router", saved)
    assert bank["router"] == (await bank_status(cluster.api, "taught")).router and bank["documents"] == len(tiny.CORPUS)
