"""`msa backup`, and `msa restore` into an empty cluster."""

import asyncio
import json
import sys
import urllib.request

import pytest

from msa_core.errors import Unauthenticated
from msa_core.proto import api
from msa_server.client.connection import connect
from tests.support import tiny
from tests.support.cluster import ask, eventually, listed, put, scores, start_cluster
from tests.support.command import msa
from tests.support.programs import free_ports, running_program


@pytest.fixture(params=["folder", "s3"])
async def place(request, tmp_path):
    """A backup's place, and the variables that it needs."""
    if request.param == "folder":
        yield str(tmp_path / "backups"), {}
        return
    [port] = free_ports(1)
    url = f"http://127.0.0.1:{port}"

    def make_bucket():
        try:
            return urllib.request.urlopen(urllib.request.Request(f"{url}/bucket", method="PUT"), timeout=10)
        except OSError:
            return False

    with running_program(tmp_path / "s3.log", sys.executable, "-m", "moto.server", "-H127.0.0.1", f"-p{port}"):
        await eventually(make_bucket, 60)
        yield "s3://bucket/msa", {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}


async def command(*arguments, **options):
    return await asyncio.to_thread(msa, *arguments, **options)


async def everything(client):
    keys = (await client.list_keys(api.ListKeysRequest())).keys
    return {
        "keys": [(key.name, key.grants, key.storage_quota, key.bytes_stored) for key in keys],
        "usage": [row async for page in client.list_usage(api.ListUsageRequest()) for row in page.usage],
        **{bank: await listed(client, bank) for bank in ("default", "team", "empty")},
    }


async def test_a_backup_restores_every_bank_key_and_count_into_an_empty_cluster(tmp_path, place, postgres, encoded):
    location, variables = place
    async with start_cluster(tmp_path / "old", shards=2, corpus=tiny.CORPUS) as old:
        key = {"name": "root", "grants": [{"bank": "*", "scope": "SCOPE_ADMIN"}], "storage_quota": 999}
        secret = (await old.api.create_key(api.CreateKeyRequest(key=key))).secret
        backing_up = ("backup", location, "--server", old.address, "--api-key", secret, "--json")
        async with connect(old.address, secret) as client:
            first = json.loads((await command(*backing_up, **variables)).stdout)["backup"]
            await put(client, {"a": ("text", {"n": 1})}, bank="team")
            await client.create_bank(api.CreateBankRequest(name="empty"))
            ranking = await scores(client)
            await ask(client, tiny.CASES[0]["question"])
            expected = await everything(client)
        saved = json.loads((await command(*backing_up, "--keep=1", **variables)).stdout)
        assert saved["banks"] == ["default", "empty", "team"] and saved["deleted"] == [first.rpartition("/")[2]]

    encoded.clear()
    async with start_cluster(tmp_path / "new", shards=3, catalog=postgres.new_database()) as new:
        restoring = ("restore", location, "--server", new.address)
        assert "3 banks" in (await command(*restoring, **variables)).stdout
        with pytest.raises(Unauthenticated):
            await listed(new.api)
        again = await command(*restoring, "--api-key", secret, check=False, **variables)
        assert "--replace" in again.stderr
        await command("restore", saved["backup"], *restoring[2:], "--api-key", secret, "--replace", **variables)
        async with connect(new.address, secret) as client:
            assert await everything(client) == expected and not encoded
            assert await scores(client) == pytest.approx(ranking)


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("manifest.json", None, "no whole backup"),
        ("manifest.json", '{"format": 2}', "later format"),
        ("manifest.json", '{"model": "m", "banks": [{"name": "a", "file": "../x", "bytes": 1}]}', "is damaged"),
        ("bank-0.snapshot", None, "lacks"),
        ("bank-0.snapshot", "MSA-SNAPSHOT\2\0\0\0", "cut short"),
        ("accounts.json", '{"keys": [{}], "usage": []}', "keys and usage is damaged"),
    ],
)
async def test_a_damaged_backup_is_named(tmp_path, file, content, named):
    async with start_cluster(tmp_path / "data", corpus=["text"]) as cluster:
        await command("backup", tmp_path / "backups", "--server", cluster.address)
        [path] = (tmp_path / "backups").glob(f"*/{file}")
        assert not path.stat().st_mode & 0o077
        path.unlink() if content is None else path.write_text(content)
        result = await command("restore", tmp_path / "backups", "--replace", "--server", cluster.address, check=False)
        assert result.returncode and named in result.stderr and await listed(cluster.api) == {"0": "text"}
