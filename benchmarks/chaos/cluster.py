"""Two of everything, each a process of its own: gateways on PostgreSQL, and nodes that are reached through relays."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.chaos.network import Relay
from benchmarks.serving import TINY
from msa_core.errors import Unavailable
from msa_core.proto import api
from msa_server.client.connection import connect
from msa_server.services import Api
from tests.support.postgres import Postgres, find_programs, running_postgres

WHOLE_SECONDS = 180


class Daemon:
    """A process that keeps its port when it is started again."""

    def __init__(self, role: str, arguments: list[str], log: Path, spared: bool) -> None:
        self.role = role
        # It is never ended, so that its memory shows any growth.
        self.spared = spared
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.relay = Relay(self.port)
        self._command = [sys.executable, "-m", "msa_server", *arguments, f"--grpc-port={self.port}"]
        self._log = log
        self.start()

    def start(self) -> None:
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()

    @property
    def megabytes(self) -> float:
        """Its own, without the files that it maps."""
        memory = psutil.Process(self.process.pid).memory_info()
        return (memory.rss - getattr(memory, "shared", 0)) / 1e6


@dataclass
class Cluster:
    daemons: list[Daemon]
    # These hide nothing by trying again.
    gateways: list[Api]
    postgres: Postgres

    async def whole(self) -> list[api.NodeStatus]:
        """Waits until each gateway finds every node healthy and every replica up to date."""
        async with asyncio.timeout(WHOLE_SECONDS):
            while True:
                with contextlib.suppress(Unavailable):
                    statuses = [await gateway.status(api.StatusRequest()) for gateway in self.gateways]
                    if all(map(_is_whole, statuses)):
                        return list(statuses[0].nodes)
                await asyncio.sleep(0.5)


def _is_whole(status: api.StatusResponse) -> bool:
    is_level = not any(bank.lagging_replicas or bank.problem for bank in status.banks)
    return status.ready and is_level and all(node.healthy for node in status.nodes)


@contextlib.asynccontextmanager
async def running_cluster(transport: str, logs: Path | None) -> AsyncIterator[Cluster]:
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = stack.enter_context(running_postgres(find_programs()))
        daemons: list[Daemon] = []

        async def start(role: str, twin: int, *arguments: str) -> None:
            log = (logs or folder) / f"{len(daemons)}-{role}.log"
            daemons.append(daemon := Daemon(role, list(arguments), log, spared=not twin))
            stack.callback(daemon.end)
            await stack.enter_async_context(daemon.relay.serving())

        node = ("--device=cpu", "--threads=1", f"--kv-transport={transport}")
        for twin in range(2):
            for role in ("prefill", "decode"):
                await start(role, twin, "node", role, *node, f"--model={TINY}", "--dtype=float32", "--kv-tokens=8192")
            for shard in range(2):
                await start("memory", twin, "node", "memory", *node, f"--data={folder / str(twin)}", f"--shard={shard}")
        nodes = ",".join(daemon.relay.address for daemon in daemons)
        gateway = (f"--model={TINY}", f"--catalog={postgres.new_database()}", f"--nodes={nodes}", "--shards=2")
        for twin in range(2):
            await start("gateway", twin, "gateway", *gateway, "--no-http")

        addresses = [f"127.0.0.1:{daemon.port}" for daemon in daemons if daemon.role == "gateway"]
        gateways = [await stack.enter_async_context(connect(address, attempts=1)) for address in addresses]
        cluster = Cluster(daemons, gateways, postgres)
        await cluster.whole()
        yield cluster
