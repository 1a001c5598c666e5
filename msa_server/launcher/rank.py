"""A further rank of a node. It does what the first rank tells it, and moves its own part of the KV.

As a program, it is one that the first rank has started, and gets its job on standard input.
"""

import asyncio
import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from torch import distributed

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.config import DecoderConfig
from msa_core.distributed.group import Group
from msa_core.distributed.meeting import LOOPBACK, Meeting
from msa_core.distributed.mesh import Mesh
from msa_core.engine.follower import Follower
from msa_core.errors import MsaError, Unavailable, describe
from msa_core.models.loader import Model, load_model
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.rpc.server import Server, is_loopback
from msa_core.rpc.tls import NODE_NAME, Tls, TlsFiles
from msa_core.runtime.tasks import first_of
from msa_core.runtime.worker import Worker
from msa_core.settings import NodeSettings
from msa_core.transport.interface import TransportOptions
from msa_core.transport.receiver import Receiver
from msa_core.transport.sender import Sender
from msa_server.launcher.lines import Line, call_first
from msa_server.launcher.site import Site
from msa_server.launcher.supervision import die_with_launcher

Result = TypeVar("Result")

_EVERY_ADDRESS = ("0.0.0.0", "::", "")


async def follow(checkpoint: Checkpoint, settings: NodeSettings, site: Site, meeting: Meeting) -> None:
    """Returns when the node stops, and raises if it fails. The process must then exit, whatever its threads do."""
    line = await in_daemon(lambda: call_first(meeting))
    commands: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
    await first_of(
        [in_daemon(lambda: _listen(line, commands)), _serve(checkpoint, settings, site, meeting, line, commands)]
    )


async def _serve(
    checkpoint: Checkpoint,
    settings: NodeSettings,
    site: Site,
    meeting: Meeting,
    line: Line,
    commands: "queue.SimpleQueue[list[Any]]",
) -> None:
    worker = Worker(settings.threads)
    peers = Peers(site.tls, site.secret)
    try:
        server = Server(site.host, 0, site.tls, site.secret)
        transports = TransportOptions.of(settings, peers, site.is_loopback)
        group = Group(Mesh.of(DecoderConfig.of(checkpoint), settings), meeting.rank)
        model = await worker.run(load_model, checkpoint, settings, group)
    except Exception as error:
        line.say("error", describe(error))
        raise
    device = model.decoder.device
    sender = Sender(transports, device)
    follower = Follower(model, settings, sender, Receiver(peers, transports, device), lambda report: line.say(*report))

    def compute() -> None:
        commands.get()  # All ranks are ready.
        group.connect(meeting, device, settings.stall_seconds)
        while True:
            follower.obey(commands.get())

    async with server.serving({node.DESCRIPTOR.services_by_name["TransferService"]: sender}):
        line.say("ready", _advertised(server, meeting), await asyncio.to_thread(traits, model))
        await worker.run(compute)


def _listen(line: Line, commands: "queue.SimpleQueue[list[Any]]") -> None:
    """Apart from the thread that obeys, which may be waiting for a rank that has gone."""
    for command in line.hear():
        if command == ["stop"]:
            return
        if command == ["fail"]:
            raise Unavailable("the node has failed, and its first rank says why")
        commands.put(command)
    raise Unavailable("the node's first rank has gone")


def _advertised(server: Server, meeting: Meeting) -> str:
    """As in a Source."""
    if server.host not in _EVERY_ADDRESS:
        return server.address
    port = server.address.rpartition(":")[2]
    if is_loopback(meeting.host):
        return f":{port}"
    return f"[{meeting.host}]:{port}" if ":" in meeting.host else f"{meeting.host}:{port}"


def traits(model: Model) -> list[list[str]]:
    """What all of a node's ranks must agree in, as names and values."""
    fingerprint, mesh = model.fingerprint, model.group.mesh
    values = {
        "weights": fingerprint.weights,
        "config": fingerprint.config,
        "dtype": fingerprint.dtype,
        "bits of weights": model.weight_bits,
        "kind of device": model.decoder.device.type,
        "block size": model.attention.block_size,
        "adapters": list(model.adapters.values()),
        "stages' layers": [len(stage.layers) for stage in mesh.stages],
        "stripes": mesh.stripes,
    }
    return [[name, str(value)] for name, value in values.items()]


def file_store(path: str) -> Any:
    stores: Any = distributed  # What it has depends on the build.
    return stores.FileStore(path)


async def in_daemon(work: Callable[[], Result]) -> Result:
    """For a wait on another rank, which nothing can interrupt."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="msa-rank", daemon=True).start()
    return await asyncio.wrap_future(future)


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    die_with_launcher()
    folder, name = job["checkpoint"]
    host, tls_files, secret = job["site"]
    path, size, meeting_secret = job["meeting"]
    site = Site(host, Tls(TlsFiles(*map(Path, tls_files)), NODE_NAME) if tls_files else None, secret)
    meeting = Meeting(file_store(path), job["rank"], size, LOOPBACK, meeting_secret)

    async def run() -> None:
        try:
            await follow(Checkpoint(Path(folder), name), NodeSettings(**job["settings"]), site, meeting)
        except MsaError:
            pass  # The first rank knows, and says why.
        except Exception as error:
            print(f"a rank failed: {describe(error)}", file=sys.stderr, flush=True)
        finally:
            os._exit(1)

    asyncio.run(run())


if __name__ == "__main__":
    main()
