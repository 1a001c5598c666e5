"""The chart's own commands and variables, as local processes."""

import asyncio
import base64
import contextlib
import itertools
import json
import sys

import pytest

from msa_core.proto import api
from msa_core.runtime.tasks import running
from msa_server import AsyncClient, Unauthenticated
from msa_server.client.connection import connect
from tests.support import tiny
from tests.support.chart import of_kind, render
from tests.support.pods import Release

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")

ONE_CORE = {"resources": {"requests": {"cpu": "1"}}, "env": {"MSA_KV_TOKENS": 8192}}
QUICK = {"model": {"name": str(tiny.MODEL)}, "lifecycle": {"minReadySeconds": 3}}
CORPUS = {str(number): text for number, text in enumerate(tiny.CORPUS)}


@contextlib.asynccontextmanager
async def installed(manifests, folder):
    async with contextlib.aclosing(Release(manifests, folder)) as release:
        await release.install()
        async with (
            release.service("grpc") as address,
            AsyncClient(address, api_key=release.secret("msa-auth", "admin-key")) as client,
            AsyncClient(address) as stranger,
        ):
            with pytest.raises(Unauthenticated):
                await stranger.banks()
            await client.add(CORPUS)
            yield release, client


@pytest.mark.long
async def test_a_rolling_restart_of_every_pod_under_load_fails_no_request(postgres, tmp_path):
    """With two shards of two replicas, and two pods of each other role."""

    async def ask(cases):
        for case in itertools.cycle(cases):
            assert (await client.ask(case["question"])).transcript == case["transcript"]
            done.append("ask")
            await asyncio.sleep(0.3)

    async def write():
        for number in itertools.count():
            await client.add({str(number): "text"}, bank="written")
            assert len((await client.search("q", limit=1000, bank="written")).hits) == number + 1
            done.append("write")
            await asyncio.sleep(1)

    manifests = render(
        **QUICK,
        **dict.fromkeys(("prefill", "decode"), ONE_CORE | {"replicas": 2}),
        memory={"shards": 2, "replicas": 2},
        gateway={"replicas": 2, "preStopSeconds": 1},
        catalog={"kind": "postgresql", "existingSecret": "catalog"},
    )
    url = base64.b64encode(postgres.new_database().encode()).decode()
    manifests.append({"kind": "Secret", "metadata": {"name": "catalog"}, "data": {"url": url}})
    done = []
    async with installed(manifests, tmp_path) as (release, client):
        old = {node.pid for node in (await client.status()).nodes if node.healthy}
        async with (
            running(ask(tiny.CASES[::2])) as one,
            running(ask(tiny.CASES[1::2])) as two,
            running(write()) as three,
        ):
            await release.restart()
            assert not [load.result() for load in (one, two, three) if load.done()]
        new = {node.pid for node in (await client.status()).nodes if node.healthy}
        assert len(new) == len(old) and not new & old and done.count("ask") > 5 and done.count("write") > 2

        for pod in (pod for pod in release.pods if pod.serving):
            assert "\nmsa_" in (await pod.get("/metrics", "metrics")).text
        # So the client's retries hid nothing but a connection that was closing.
        lines = [json.loads(line) for pod in release.pods if pod.address for line in pod.log.read_text().splitlines()]
        assert {line["code"] for line in lines if "code" in line} <= {"OK", "CANCELLED", "UNAUTHENTICATED"}
        assert not [line for line in lines if line["level"] == "error"]
        print(len(done), "requests")

        fewer = render(**QUICK, catalog={"kind": "postgresql", "existingSecret": "catalog"})
        status, log = await release.run_hook(of_kind(fewer, "Job")["msa-migrate"])
        assert status and "msa shard drain 1" in log


@pytest.mark.long
async def test_the_default_values_answer_and_pass_their_upgrade_hook(tmp_path):
    async with installed(render(**QUICK, prefill=ONE_CORE, decode=ONE_CORE), tmp_path) as (release, client):
        assert (await client.ask(tiny.CASES[0]["question"])).text == "Orla Venn"
        assert (await release.run_hook(of_kind(render(**QUICK, upgrade=True), "Job")["msa-migrate"]))[0] == 0


@pytest.mark.long
async def test_the_next_models_pods_take_over_and_the_hook_refuses_any_other_way(tmp_path):
    other = tiny.variant(tmp_path / "model", rms_norm_eps=1.1e-6)
    hook = of_kind(render(model={"name": other.name}, upgrade=True), "Job")["msa-migrate"]
    team = {"name": "team", "secret": {"name": "team", "key": "key"}, "grants": ["read"], "tokenQuota": 2_000_000}
    values = {"nextModel": {"name": other.name}, "auth": {"keys": [team]}}
    manifests = render(**QUICK, **values, prefill=ONE_CORE, decode=ONE_CORE)
    secret = "a-secret-of-the-teams-own"
    manifests.append(
        {"kind": "Secret", "metadata": {"name": "team"}, "data": {"key": base64.b64encode(secret.encode())}}
    )
    async with installed(manifests, tmp_path) as (release, client), release.service("grpc") as address:
        status, log = await release.run_hook(hook)
        assert status and "msa model add" in log
        async with connect(address, release.secret("msa-auth", "admin-key")) as operator:
            await operator.add_model(api.AddModelRequest(model=other.name))
            await operator.retire_model(api.RetireModelRequest())
        assert (await release.run_hook(hook))[0] == 0
        for pod in release.pods:
            if pod.labels["app.kubernetes.io/component"] in ("prefill", "decode"):
                await pod.terminate()
        async with AsyncClient(address, api_key=secret) as member:
            assert (await member.ask(tiny.CASES[0]["question"])).text == "Orla Venn"
        assert [(row.key, row.requests) for row in await client.usage()] == [("team", 1)]
