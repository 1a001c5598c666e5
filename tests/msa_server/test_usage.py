"""Usage, quotas, and a key's life."""

import asyncio
import contextlib
import json
import time

import pytest

from msa_core.errors import InvalidArgument, OverQuota, PermissionDenied, Unauthenticated
from msa_core.proto import api
from msa_server.cli.options.keys import declared_keys
from msa_server.client.connection import connect
from msa_server.gateway.access.keyring import KEY
from msa_server.gateway.access.ledger import Ledger
from tests.support import tiny
from tests.support.cluster import (
    ask,
    delete,
    eventually,
    generate,
    put,
    reindex,
    restore,
    search,
    serving,
    snapshot,
    start_cluster,
)
from tests.support.command import msa, msa_json
from tests.support.web import http_client, serving_http

ADMIN = [{"bank": "*", "scope": "SCOPE_ADMIN"}]
WRITE = [{"bank": "*", "scope": "SCOPE_WRITE"}]
FIVE = {"text": "Once", "stopping": {"max_tokens": 5, "ignore_eos": True}}


async def new_key(gateway, name, grants=WRITE, **fields):
    return (await gateway.create_key(api.CreateKeyRequest(key={"name": name, "grants": grants, **fields}))).secret


async def key_of(gateway, name):
    return next(key for key in (await gateway.list_keys(api.ListKeysRequest())).keys if key.name == name)


async def usage_of(client, **fields):
    rows = [row async for page in client.list_usage(api.ListUsageRequest(**fields)) for row in page.usage]
    return {(row.key, row.bank): [row.requests, row.prompt_tokens, row.completion_tokens] for row in rows}


async def is_refused(call, kind):
    with contextlib.suppress(kind):
        await call
        return False
    return True


async def test_usage_is_the_sum_of_the_replies_over_two_gateways_and_a_restart(tmp_path, catalog):
    expected = {}

    def note(key, bank, usage):
        counts = (1, usage.prompt_tokens, usage.completion_tokens)
        expected[key, bank] = list(map(sum, zip(expected.get((key, bank), (0, 0, 0)), counts, strict=True)))

    async def use(address):
        for name, secret in secrets.items():
            async with connect(address, secret) as client:
                note(name, "default", (await ask(client, tiny.CASES[12]["question"])).usage)
                note(name, "", (await generate(client, **FIVE, decoding={"choices": 2})).usage)
                async for reply in client.batch_ask(api.BatchAskRequest(requests=[{"question": "Who?"}] * 2)):
                    note(name, "default", reply.answer.usage)
                await search(client, "q")
                note(name, "default", api.Usage())
                assert await is_refused(ask(client, "q", stopping={"max_tokens": -1}), InvalidArgument)

    async with start_cluster(tmp_path, catalog=catalog, corpus=tiny.CORPUS) as cluster:
        secrets = {
            "root": await new_key(cluster.gateway, "root", ADMIN),
            "team": await new_key(cluster.gateway, "team"),
        }
        for _ in range(2):
            async with cluster.another_gateway() as other, serving(other) as address:
                await asyncio.gather(use(cluster.address), use(address))
        async with connect(cluster.address, secrets["root"]) as root, connect(cluster.address, secrets["team"]) as team:
            assert await usage_of(root) == expected
            assert await usage_of(team, bank="default") == {("team", "default"): expected["team", "default"]}
            assert not await usage_of(root, until="2020-01-01")
            assert await is_refused(usage_of(team, key="root"), PermissionDenied)
            assert await is_refused(usage_of(root, since="yesterday"), InvalidArgument)
    lines = msa_json("usage", *(("--catalog", catalog) if catalog else ("--data", tmp_path)))
    assert list(lines[0]) == ["key", "bank", "day", "requests", "prompt_tokens", "completion_tokens"]
    assert {(line["key"], line["bank"]): list(line.values())[3:] for line in lines} == expected


async def test_a_token_quota_holds_on_every_gateway_and_an_abandoned_stream_counts(tmp_path):
    async with start_cluster(tmp_path) as cluster, cluster.another_gateway() as other, serving(other) as address:
        await new_key(cluster.gateway, "root", ADMIN)
        secret = await new_key(cluster.gateway, "team", token_quota=12)
        await other.keyring.refresh()
        async with connect(cluster.address, secret) as client, connect(address, secret) as elsewhere:
            endless = api.GenerateRequest(
                token_ids={"ids": [5] * 12}, stopping={"max_tokens": 9000, "ignore_eos": True}
            )
            async with contextlib.aclosing(client.generate(endless)) as stream:
                await anext(stream)
            await eventually(lambda: not cluster.gateway.requests.count)
            with pytest.raises(OverQuota, match="quota of 12 tokens a day"):
                await generate(client, **FIVE)
            await cluster.gateway._ledger.sync()
            await other._ledger.sync()
            assert await is_refused(ask(elsewhere, "q"), OverQuota) and not await search(elsewhere, "q")
        async with (
            serving_http(other) as server,
            http_client(server, headers={"authorization": f"Bearer {secret}"}) as http,
        ):
            refused = await http.post("/v1/completions", json={"prompt": "Once"})
            assert (refused.status_code, refused.json()["error"]["code"]) == (429, "insufficient_quota")
            assert refused.headers["x-should-retry"] == "false"
            assert (await http.get("/v1/usage")).json()["usage"][0]["prompt_tokens"] == 12


@pytest.mark.parametrize(("period", "renewed"), [("PERIOD_DAY", [True, True]), ("PERIOD_MONTH", [False, True])])
async def test_a_quota_is_renewed_with_its_period(loaded, period, renewed):
    async def run():
        KEY.set(key)
        ledger.count("bank", 4, 6)
        found = []
        for days in (1, 31):
            await ledger.sync()
            now[0] += days * 86_400
            found.append(not await is_refused(asyncio.to_thread(ledger.require_tokens), OverQuota))
        return found

    now, key = [86_400.0 * 365], api.Key(name=period, token_quota=10, quota_period=period)
    ledger = Ledger(loaded.gateway.catalog, lambda: [key], lambda: now[0])
    assert await asyncio.create_task(run()) == renewed


async def test_a_storage_quota_follows_what_a_key_owns(tmp_path, catalog):
    async with start_cluster(tmp_path, catalog=catalog, corpus=tiny.CORPUS[:2]) as cluster:
        gateway = cluster.gateway

        async def stored():
            return (await key_of(gateway, "team")).bytes_stored

        await new_key(gateway, "root", ADMIN)
        async with connect(cluster.address, await new_key(gateway, "team", storage_quota=20)) as team:
            await put(team, {"a": "é" * 5})
            await put(team, {"b": "x" * 10}, bank="other")
            with pytest.raises(OverQuota, match="would have 21 bytes stored, and its storage quota is 20"):
                await put(team, {"c": "x"})
            await put(team, {"a": "short"})
            await reindex(gateway)
            await restore(gateway, await snapshot(gateway), replace=True)
            assert await stored() == 15
            await gateway.update_key(api.UpdateKeyRequest(key={"name": "team", "grants": WRITE, "storage_quota": 1}))
            await put(team, {"a": "less"})
            await delete(team, "a")
            await gateway.delete_bank(api.DeleteBankRequest(name="other"))
            assert await stored() == 0


async def test_a_key_expires_rotates_and_tells_when_it_was_last_used(tmp_path):
    async def works(secret):
        async with connect(cluster.address, secret) as client:
            return not await is_refused(client.list_banks(api.ListBanksRequest()), Unauthenticated)

    async def rotate(seconds):
        return (await gateway.rotate_key(api.RotateKeyRequest(name="team", overlap_seconds=seconds))).secret

    async with start_cluster(tmp_path) as cluster:
        gateway = cluster.gateway
        await new_key(gateway, "root", ADMIN)
        first = await new_key(gateway, "team", expires={"seconds": int(time.time()) + 600})
        assert not (await key_of(gateway, "team")).HasField("last_used") and await works(first)
        assert abs((await key_of(gateway, "team")).last_used.seconds - time.time()) < 30
        second = await rotate(600)
        assert await works(first) and await works(second)
        third = await rotate(0)
        assert [await works(secret) for secret in (first, second, third)] == [False, False, True]
        await gateway.update_key(api.UpdateKeyRequest(key={"name": "team", "grants": WRITE, "expires": {"seconds": 1}}))
        with pytest.raises(Unauthenticated, match="'team' has expired"):
            gateway.keyring.identify(third)


async def test_declared_keys_are_made_rotated_and_deleted_and_others_stay(tmp_path, monkeypatch):
    def declaring(**secrets):
        for name, secret in secrets.items():
            monkeypatch.setenv(name, secret * 16 + "\n")
        entries = [
            {"name": name, "secret_variable": name, "grant": ["read:a"], "token_quota": "2k"} for name in secrets
        ]
        return cluster.another_gateway(keys=declared_keys(json.dumps(entries)))

    async with start_cluster(tmp_path, grpc=False) as cluster:
        await new_key(cluster.gateway, "root", ADMIN)
        async with declaring(one="1", two="2") as gateway:
            assert gateway.keyring.identify("2" * 16).token_quota == 2000
        async with declaring(one="3") as gateway:
            assert [gateway.keyring.identify(digit * 16).name for digit in "13"] == ["one", "one"]
            assert sorted(key.name for key in gateway.keyring.every()) == ["one", "root"]
    for wrong in ("{", '["a"]', '[{"name": "a"}]', '[{"name": "a", "secret_variable": "UNSET", "grant": "read"}]'):
        with pytest.raises(InvalidArgument, match=r"--keys takes|isn't set"):
            declared_keys(wrong)


def test_the_commands_set_and_show_a_keys_limits(tmp_path):
    data = ("--data", tmp_path)
    msa("key", "create", "root", "--grant=admin", *data)
    msa(
        "key",
        "create",
        "team",
        "--grant=read",
        "--token-quota=5M",
        "--storage-quota=1GiB",
        "--expires=2099-01-31",
        *data,
    )
    msa("key", "update", "team", "--quota-period=month", *data)
    assert msa("key", "rotate", "team", "--overlap=1h", *data).stdout.startswith("msa_")
    team = msa_json("key", "ls", *data)[1]
    limits = [team[name] for name in ("token_quota", "quota_period", "storage_quota", "expires")]
    assert limits == [5_000_000, "month", 1 << 30, "2099-01-31T00:00:00Z"] and team["old_secret_expires"]
    assert "0 of 5,000,000 this month" in msa("key", "ls", *data).stdout
    assert "--expires takes" in msa("key", "update", "team", "--expires=soon", *data, check=False).stderr
