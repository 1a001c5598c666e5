"""A second model beside the first: twins, traffic, going back, and retiring."""

import asyncio
import contextlib
import itertools
import logging

import pytest

from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import InvalidArgument, Mismatch, NotFound, Unavailable
from msa_core.proto import api
from msa_core.runtime.tasks import running
from msa_core.settings import NodeSettings
from msa_server.gateway.catalog import banks
from msa_server.gateway.settings import GatewaySettings
from msa_server.launcher.layout import Layout, catalog_file
from msa_server.launcher.local import local_cluster
from tests.support import tiny
from tests.support.cluster import (
    ask,
    compact,
    delete,
    eventually,
    generate,
    listed,
    put,
    reindex,
    search,
    start_cluster,
)
from tests.support.command import daemon, msa, msa_json
from tests.support.web import http_client, serving_http

CASE = tiny.CASES[0]
OLD = Fingerprint.of(tiny.checkpoint()).digest
SHORT = {"max_tokens": 2}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Another checkpoint, whose answers are the same."""
    return tiny.variant(tmp_path_factory.mktemp("other") / "model", rms_norm_eps=1.1e-6)


async def add(client, checkpoint, nodes=(), **fields):
    return (await client.add_model(api.AddModelRequest(model=checkpoint.name, nodes=nodes, **fields))).models


async def shift(client, share, *names):
    return (await client.shift_traffic(api.ShiftTrafficRequest(share=share, banks=names))).models


async def retire(client):
    return (await client.retire_model(api.RetireModelRequest())).models


async def new_share(client, times=8, **fields):
    answers = await asyncio.gather(*(ask(client, "q", stopping=SHORT, **fields) for _ in range(times)))
    return sum(answer.model_fingerprint != OLD for answer in answers) / times


async def test_a_change_and_a_rollback_under_load_fail_nothing_and_lose_nothing(tmp_path, catalog, other):
    models, kept = [], {}

    async def asking(client):
        while True:
            answer = await ask(client, CASE["question"])
            assert (answer.text, answer.citations[0].text) == ("Orla Venn", tiny.CORPUS[int(answer.citations[0].id)])
            models.append(answer.model_fingerprint)

    async def writing():
        """Each write is read back through the other gateway."""
        for number in itertools.count():
            writer, reader = gateways[number % 2], gateways[1 - number % 2]
            id = str(number % 7)
            if id in kept and number % 3 == 0:
                await delete(writer, id, bank="written")
                del kept[id]
            else:
                await put(writer, {id: f"edition {number}"}, bank="written")
                kept[id] = f"edition {number}"
            assert {hit.id: hit.text for hit in await search(reader, "q", bank="written")} == kept
            await put(writer, ["text"], bank=f"new-{number // 8}")

    async def answers(count):
        """The models of the next ones, leaving out those that have begun."""
        known = len(models) + 2
        await eventually(lambda: len(models) >= known + count or any(load.done() for load in loads), 60)
        assert not [load.result() for load in loads if load.done()]
        return models[known:]

    async with (
        start_cluster(tmp_path, catalog=catalog, corpus=tiny.CORPUS) as cluster,
        cluster.another_gateway() as second,
        contextlib.AsyncExitStack() as stack,
    ):
        gateways = (cluster.api, second)
        loads = [await stack.enter_async_context(running(load)) for load in (*map(asking, gateways), writing())]
        nodes, _ = await cluster.start_model(other)
        await add(cluster.api, other, nodes)
        await second.models.refresh()
        assert set(await answers(4)) == {OLD}
        await shift(cluster.api, 1)
        assert OLD not in await answers(4)
        await shift(second, 0)
        assert set(await answers(4)) == {OLD}
        await shift(second, 0.5)
        await answers(4)
        assert await retire(cluster.api) == api.Models(current=other.name)
        assert OLD not in await answers(4)

        written = dict(kept)
        await stack.aclose()
        assert len((await listed(second, "written")).items() ^ written.items()) <= 2  # One write was under way.
        stored = await second.catalog.read(banks.every)
        assert {(bank.stage, bank.fingerprint.model) for bank in stored} == {("serving", other.name)}


async def test_traffic_moves_by_bank_and_by_share_and_falls_back(tmp_path, other):
    async with start_cluster(tmp_path, corpus=tiny.CORPUS[:3]) as cluster:
        client = cluster.api
        await put(client, ["text"], bank="canary", passage_tokens=24)
        with pytest.raises(NotFound, match="msa model add"):
            await shift(client, 1)
        with pytest.raises(InvalidArgument, match="served already"):
            await add(client, tiny.checkpoint())
        nodes, stop = await cluster.start_model(other)
        models = await add(client, other, nodes)
        assert [(bank.name, bank.ready) for bank in models.banks] == [("canary", True), ("default", True)]
        status = await client.status(api.StatusRequest())
        assert status.next_model == other.name and all(node.healthy for node in status.nodes)
        assert not status.warnings and not any(bank.progress.stage for bank in status.banks)

        await shift(client, 1, "canary")
        assert (await new_share(client, bank="canary"), await new_share(client)) == (1, 0)
        with pytest.raises(Mismatch, match="numbers its passages"):
            await ask(client, "q", bank="canary", routing={"selections": {"numbers": [0]}})
        with pytest.raises(Mismatch, match="being changed"):
            await reindex(client)
        await shift(client, 0.5)
        assert 0.15 < await new_share(client, 60) < 0.85
        assert await new_share(client, session={"id": "stays"}) in (0, 1)
        await shift(client, 1)
        assert (await generate(client, text="Once", stopping=SHORT)).model_fingerprint != OLD

        await put(client, {"secret": "forget-me"}, bank="canary")
        await delete(client, "secret", bank="canary")
        await compact(client, "canary")
        texts = await cluster.gateway.catalog.read(lambda db: db.exec_driver_sql("SELECT text FROM passages").all())
        assert ("text",) in texts and ("forget-me",) not in texts
        stored = await cluster.gateway.catalog.read(banks.every)
        assert [bank.settings.passage_tokens for bank in stored if bank.name == "canary"] == [24, 24]

        await stop()
        assert "next model can't answer" in (await client.status(api.StatusRequest())).warnings[0]
        await put(client, {"late": "text"})
        assert await new_share(client) == 0
        with pytest.raises(Unavailable, match="nothing is retired"):
            await retire(client)
        assert not (await client.cancel_model(api.CancelModelRequest())).models.next
        assert len(await cluster.gateway.catalog.read(banks.every)) == 2 and await new_share(client) == 0


async def test_a_gateway_that_is_started_with_either_name_serves_what_the_catalog_says(tmp_path, other, caplog):
    caplog.set_level(logging.WARNING)
    async with start_cluster(tmp_path, corpus=tiny.CORPUS[:3]) as cluster:
        nodes, _ = await cluster.start_model(other)
        await add(cluster.api, other, nodes)
        async with cluster.another_gateway(model=other) as early:
            assert await new_share(early) == 0
        third = tiny.variant(tmp_path / "third", rms_norm_eps=1e-3)
        with pytest.raises(Mismatch, match="start with either"):
            await cluster.another_gateway(model=third).__aenter__()
        with pytest.raises(Mismatch, match="another model can't be added"):
            await add(cluster.api, third)
        assert "msa model retire" in msa("migrate", "--data", tmp_path, "--model", other.name, check=False).stderr

        await retire(cluster.api)
        msa("migrate", "--data", tmp_path, "--model", other.name)
        assert "msa model add" in msa("migrate", "--data", tmp_path, "--model", third.name, check=False).stderr
        async with cluster.another_gateway() as late, serving_http(late) as server, http_client(server) as http:
            assert await new_share(late) == 1 and f"the model is now {other.name}" in caplog.text
            body = {"model": str(tiny.MODEL), "prompt": "Once", "max_tokens": 1}
            assert (await http.post("/v1/completions", json=body)).json()["model"] == other.name


async def test_a_launcher_starts_and_stops_the_nodes_and_resumes_after_a_restart(tmp_path):
    """From a native checkpoint to an adapted one, whose banks have other settings."""
    ordinary = tiny.ordinary(tmp_path / "model")
    settings = GatewaySettings(catalog_file(tmp_path), encoders=tiny.NO_ENCODERS)

    def serving(checkpoint):
        return local_cluster(checkpoint, tmp_path, settings, NodeSettings(device="cpu", kv_tokens=4096), Layout())

    async with serving(tiny.checkpoint()) as gateway:
        await put(gateway, tiny.CORPUS[:5])
        await add(gateway, ordinary, background=True)
    async with serving(tiny.checkpoint()) as gateway:
        await retire(gateway)

        async def has_only_new_nodes():
            nodes = (await gateway.status(api.StatusRequest())).nodes
            return [node.model for node in nodes if node.role == "decode"] == [ordinary.name]

        await eventually(has_only_new_nodes)
        assert (await search(gateway, tiny.CORPUS[3]))[0].id == "3"
    with pytest.raises(Mismatch, match="doesn't match the bank"):
        await serving(tiny.checkpoint()).__aenter__()


@pytest.mark.long
def test_the_commands_change_the_model_of_a_cluster_of_processes(tmp_path, other):
    flags = ("--model", tiny.MODEL, "--data", tmp_path, "--corpus", tiny.CORPUS_FILE, "--memory=1")
    with daemon(tmp_path / "log", "serve", *flags) as server:
        server.wait_for("Ready")
        target = ("--server", server.address)

        def is_old():
            [answer] = msa_json("ask", CASE["question"], *target)
            assert answer["answer"] == "Orla Venn"
            return answer["model_fingerprint"] == OLD

        assert "config.json" in msa("model", "add", tmp_path, *target, check=False).stderr
        assert "ready" in msa("model", "add", other.name, *target).stdout and len(server.children) == 5
        assert msa_json("model", "shift", "100%", *target)[0]["share"] == 1 and not is_old()
        msa("model", "rollback", *target)
        assert is_old()
        assert "no change is under way" in msa("model", "retire", *target).stdout and not is_old()
        asyncio.run(eventually(lambda: len(server.children) == 3))
