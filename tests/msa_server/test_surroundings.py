"""What databases, resolvers, proxies and kernels may do, though ours at home don't."""

import asyncio
import contextlib
import socket
import sqlite3
import threading
from types import SimpleNamespace

import psutil
import psycopg
import pytest

from msa_core.checkpoint import hub
from msa_core.errors import Mismatch, Unavailable
from msa_core.proto import api
from msa_core.rpc.server import listen
from msa_core.runtime.memory import free_host_memory
from msa_core.runtime.tasks import running
from msa_server.client.connection import connect
from msa_server.gateway.catalog import banks, topology
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.dialects import EVERYTHING
from msa_server.gateway.nodes.discovery import Discovery
from tests.support.cluster import eventually, listed, put, start_cluster
from tests.support.files import write
from tests.support.programs import free_ports


def run_sql(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


@contextlib.asynccontextmanager
async def relay(port, is_open=lambda data: True, greet=None):
    """To a port on loopback. A connection goes silent, and stays open, once `is_open` refuses what its client sends."""

    async def serve(reader, writer):
        async def pour(source, sink, passes):
            while (data := await source.read(1 << 16)) and passes(data):
                sink.write(data)
            await asyncio.Event().wait() if data else sink.close()

        writers.append(writer)
        tasks.append(asyncio.current_task())
        if greet:
            await greet(reader, writer)
        upstream, back = await asyncio.open_connection("127.0.0.1", port)
        writers.append(back)
        await asyncio.gather(
            pour(reader, back, is_open), pour(upstream, writer, lambda _: True), return_exceptions=True
        )

    writers, tasks = [], []
    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            for each in writers:
                each.close()
            for task in tasks:
                task.cancel()


async def test_a_read_only_database_is_unavailable_and_a_missing_grant_is_named(postgres):
    url = postgres.new_database()
    name = url.rpartition("/")[2]
    Database(url).close()
    run_sql(url, f"CREATE ROLE {name} LOGIN", f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {name}")
    with contextlib.closing(Database(url.replace("msa@", f"{name}@"))) as catalog:
        with pytest.raises(Mismatch, match="permission denied for table topology"):
            await catalog.write(EVERYTHING, topology.declare, 1)
        assert "permission denied" in catalog.warnings()[0]

    run_sql(url, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    with contextlib.closing(Database(url)) as catalog:
        with pytest.raises(Unavailable, match="read-only"):
            await catalog.write(EVERYTHING, topology.declare, 1)
        run_sql(url.replace(name, "postgres"), f"ALTER DATABASE {name} RESET default_transaction_read_only")
        assert await catalog.write(EVERYTHING, topology.declare, 1)


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
async def test_several_hosts_and_any_encoding_will_do(postgres, tmp_path, encoding):
    url = postgres.new_database()
    run_sql(url, f"CREATE DATABASE {encoding} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    hosts = url.replace("msa@", f"msa:p%40ss,word@127.0.0.1:{free_ports(1)[0]},").rpartition("/")[0]
    async with start_cluster(tmp_path, grpc=False, catalog=f"{hosts}/{encoding.lower()}") as cluster:
        await put(cluster.api, {"雾": ("雾 é", {"雾": "雾"})})
        assert await listed(cluster.api) == {"雾": "雾 é"} and "word" not in cluster.gateway.catalog.name


async def test_one_silent_connection_fails_its_own_write_and_a_slow_one_is_left_alone(postgres):
    url = postgres.new_database()
    port = int(url.rpartition(":")[2].partition("/")[0])
    async with relay(port, lambda data: b"'silence'" not in data) as near:
        catalog = await asyncio.to_thread(Database, url.replace(str(port), str(near), 1))
        with contextlib.closing(catalog):
            async with running(catalog.watch()), asyncio.timeout(40):
                outcomes = await asyncio.gather(
                    catalog.write("a", lambda db: db.exec_driver_sql("SELECT 'silence'")),
                    catalog.write("a", banks.every),
                    catalog.write("b", lambda db: db.exec_driver_sql("SELECT 1 FROM pg_sleep(8)").scalar()),
                    return_exceptions=True,
                )
    assert isinstance(outcomes[0], Unavailable) and outcomes[1:] == [[], 1]


@pytest.mark.parametrize(("kind", "journal"), [("nfs4", "delete"), ("cifs", "delete"), ("xfs", "wal")])
def test_sqlite_keeps_no_write_ahead_log_on_a_network_file_system(tmp_path, monkeypatch, kind, journal):
    Database(tmp_path / "catalog").close()
    mounts = [("/", "nfs"), (str(tmp_path), "autofs"), (str(tmp_path), kind), (f"{tmp_path}-other", "nfs")]
    found = [SimpleNamespace(mountpoint=point, fstype=fstype) for point, fstype in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: found)
    Database(tmp_path / "catalog").close()
    with contextlib.closing(sqlite3.connect(tmp_path / "catalog")) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() == (journal,)


async def test_a_hung_lookup_takes_one_thread_of_its_own_and_its_answer_is_used_later(monkeypatch):
    def lookup(name, port, **_):
        calls.append(threading.current_thread().name)
        gate.wait(30)
        return [(socket.AF_INET, 0, 0, "", ("127.0.0.2", port))]

    calls, gate, discovery = [], threading.Event(), Discovery(["dns://pods:7"])
    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    assert [await discovery.addresses() for _ in range(50)] == [[]] * 50 and calls == ["msa-dns"]
    gate.set()
    await eventually(discovery.addresses)


@pytest.mark.parametrize("variable", ["https_proxy", "HTTPS_PROXY"])
async def test_the_client_goes_through_a_proxy_but_not_to_loopback(loaded, monkeypatch, variable):
    async def greet(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")

    asked = []
    for name in ("no_proxy", "NO_PROXY", "https_proxy", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    async with relay(int(loaded.address.rpartition(":")[2]), greet=greet) as port:
        monkeypatch.setenv(variable, f"http://127.0.0.1:{port}")
        for address in ("gateway.invalid:443", loaded.address):
            async with connect(address, attempts=1) as client:
                assert (await client.status(api.StatusRequest())).ready
    assert asked == [[b"CONNECT", b"gateway.invalid:443"]]


@pytest.mark.parametrize("has_ipv6", [True, False])
def test_every_address_means_both_families_where_there_are_two(monkeypatch, has_ipv6):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: has_ipv6)
    monkeypatch.setattr(socket, "create_server", lambda address, **options: (address[0], options["dualstack_ipv6"]))
    assert listen("::", 0) == (("::", True) if has_ipv6 else ("0.0.0.0", False))


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("4:memory:/docker/1", {"memory/memory.limit_in_bytes": 4 << 30, "memory/memory.stat": f"total_rss {1 << 30}"}),
        ("4:cpu,memory:/a/b", {"memory/a/memory.limit_in_bytes": 3 << 30, "memory/a/memory.stat": "total_rss 0"}),
        (
            "0::/job/step",
            {"job/memory.max": 4 << 30, "job/memory.stat": f"anon {1 << 30}", "job/step/memory.max": "max"},
        ),
    ],
)
def test_a_limit_counts_in_either_version_of_control_groups_and_at_any_level(tmp_path, group, files):
    write(tmp_path / "proc/meminfo", f"MemAvailable: {64 << 20} kB\n")
    write(tmp_path / "proc/self/cgroup", f"{group}\n")
    for name, text in files.items():
        write(tmp_path / "sys/fs/cgroup" / name, f"{text}\n")
    assert free_host_memory(root=tmp_path) == 3 << 30
    assert free_host_memory(budget=3 << 30, root=tmp_path) < 3 << 30


def test_a_download_goes_elsewhere_if_the_hubs_cache_is_not_ours_to_write(monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "_snapshot", lambda model, cache_dir=None, **_: cache_dir)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "not" / "yet"))
    assert hub.download("a/b", None, []) is None
    monkeypatch.setattr(hub.os, "access", lambda path, mode: mode != hub.os.W_OK)
    assert hub.download("a/b", None, []) == hub.cached("a/b", None, []) is not None
