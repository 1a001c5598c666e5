"""The KV transports, and a sender and a receiver in processes of their own."""

import asyncio
import contextlib
import importlib.util
import os
import subprocess
import sys
import threading
import time

import numpy
import pytest
import torch

from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.rpc.server import Server
from msa_core.runtime.tasks import stream_of
from msa_core.transport.interface import TransportOptions
from msa_core.transport.receiver import Receiver
from msa_core.transport.rows import Rows
from msa_core.transport.sender import HOST, Outgoing, Sender
from msa_core.transport.staging import Milestone

needs_nixl = pytest.mark.skipif(not importlib.util.find_spec("nixl") and not os.environ.get("CI"), reason="needs nixl")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
TRANSPORTS = ["grpc", pytest.param("shared", marks=needs_linux), pytest.param("nixl", marks=needs_nixl)]
PIECE_BYTES = 32 << 20


@contextlib.asynccontextmanager
async def serving_sender(sender, tls=None):
    server = Server("127.0.0.1", 0, tls)
    async with server.serving({node.DESCRIPTOR.services_by_name["TransferService"]: sender}):
        yield server.address


def prefill_request(cluster, prompt, **fields):
    """As from a decode node of one rank, which has reserved its blocks already."""
    defaults = {"fingerprint": cluster.gateway.cluster.fingerprint.to_proto(), "block_size": 16}
    whole = node.KVPart(stop_layer=4, stop_head=2, stripes=1)
    return stream_of([node.PrefillRequest(prompt=prompt, parts=[whole], reservation={}, **defaults | fields)])


def put(sender, ticket, data):
    buffer = sender.slabs.allocate(len(data), HOST)
    buffer.bytes.copy_(data)
    sender.put(ticket, Outgoing(buffer, Milestone(HOST)))


@contextlib.contextmanager
def sender_process():
    """Yields it and its address. Its tickets "0" to "3" each have one piece of sevens."""
    with subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@contextlib.contextmanager
def doomed_receiver(address, transport, fate):
    """It pulls the ticket "0", and sends itself that signal when the first bytes have landed."""
    with subprocess.Popen([sys.executable, "-m", __name__, address, transport, str(int(fate))]) as process:
        try:
            yield process
        finally:
            process.kill()


async def _receive(address, transport, fate):
    def watch():
        landed = memory.numpy()
        while not landed[0]:
            time.sleep(0.0001)
        os.kill(os.getpid(), int(fate))

    memory = torch.zeros(PIECE_BYTES, dtype=torch.uint8)
    threading.Thread(target=watch, daemon=True).start()
    rows = Rows(memory, 4096, numpy.arange(PIECE_BYTES // 4096))
    await Receiver(Peers(), TransportOptions(transport)).pull(address, "0", 1, lambda _: rows)
    await asyncio.sleep(200)


async def _serve():
    sender = Sender(TransportOptions())
    for ticket in "0123":
        put(sender, ticket, torch.full((PIECE_BYTES,), 7, dtype=torch.uint8))
    async with serving_sender(sender) as address:
        print(address, flush=True)
        await asyncio.sleep(200)


if __name__ == "__main__":
    asyncio.run(_receive(*sys.argv[1:]) if sys.argv[1:] else _serve())
