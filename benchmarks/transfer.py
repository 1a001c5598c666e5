"""GB/s of a handoff between the pools of two processes, on each transport, as JSON. `nixl` is null without its extra.

The KV is MSA-4B's for 2,000 tokens, and goes through the nodes' own exporter and importer.
Beside them are `memcpy` within one process, a plain loopback `socket` between the two, and `frames`: gRPC with each
tensor in protobuf messages, which is how small tensors travel.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import secrets
import socket
import time
import zlib
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from statistics import median

import numpy
import torch

from benchmarks.device.workload import MSA_4B
from msa_core.checkpoint.config import DecoderConfig
from msa_core.distributed.group import Group
from msa_core.distributed.mesh import Mesh
from msa_core.engine.block_pool import BlockPool
from msa_core.handoff.exporter import Destination, Export, Exporter
from msa_core.handoff.extent import Extent
from msa_core.handoff.importer import Import, Importer, Report, Source
from msa_core.kv.cache import KVCache, KVLayout, slots_of
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.rpc.server import Server
from msa_core.rpc.services import Stream
from msa_core.runtime.worker import Worker
from msa_core.settings import NodeSettings
from msa_core.transport.frames import FrameReader
from msa_core.transport.interface import NAMES, TransportOptions
from msa_core.transport.receiver import Receiver
from msa_core.transport.sender import HOST, Sender
from msa_core.transport.tensors import pack, tensor_of

BLOCK_SIZE = 16
# Its shape begins as a DecoderConfig does. The rest is for weights, of which there are none here.
CONFIG = DecoderConfig(*vars(MSA_4B).values(), 1e-6, True, True, {}, "bfloat16")


class Pool:
    """One prompt's KV, in blocks as a pool with room gives them, or else shuffled by `seed`."""

    def __init__(self, tokens: int, seed: int | None) -> None:
        config = CONFIG
        self.group = Group(Mesh.of(config, NodeSettings()))
        layout = KVLayout(config.depth, config.kv_heads, config.head_dim, torch.bfloat16, BLOCK_SIZE)
        count = -(-tokens // BLOCK_SIZE)
        blocks = BlockPool(count, BLOCK_SIZE).allocate(count)
        if seed is not None:
            random.Random(seed).shuffle(blocks)
        self.cache = KVCache(layout, self.group.mesh.part_of(0), count, HOST)
        self.layers = range(config.depth)
        self.extent = Extent([], blocks, [0] * config.depth, tokens)
        self.slots = slots_of(blocks, BLOCK_SIZE, 0, tokens)
        self.size = tokens * layout.token_bytes
        self.bytes = self.cache.kv.view(-1).view(torch.uint8).numpy()[: self.size]

    def checksum(self) -> int:
        """Of the prompt's KV, in a way that a slot or a layer in the wrong place changes."""
        crc = 0
        for layer in self.layers:
            crc = zlib.crc32(self.cache.read(layer, self.slots).view(torch.uint8).numpy(), crc)
        return crc


class Frames:
    """A MemoryService whose Fetch gives each layer of the pool in frames."""

    def __init__(self, pool: Pool, worker: Worker) -> None:
        self._pool = pool
        self._worker = worker

    async def fetch(self, request: node.FetchRequest) -> Stream[node.FetchResponse]:
        pool = self._pool
        reads = [asyncio.ensure_future(self._worker.run(pool.cache.read, layer, pool.slots)) for layer in pool.layers]
        for read in reads:
            for message in await asyncio.to_thread(pack, node.FetchResponse(), [await read]):
                yield message

    def __getattr__(self, name: str) -> None:
        """It has no other call."""


def send(pipe: Connection, tokens: int, shuffled: bool) -> None:
    """The prefill process. Each order is a handoff's name, or empty for the socket."""

    async def serve() -> None:
        pool = Pool(tokens, 0 if shuffled else None)
        pool.cache.kv.view(torch.int16).random_()
        worker = Worker(threads=1)
        sender = Sender(TransportOptions())
        exporter = Exporter(pool.group, pool.cache, sender)
        server = Server("127.0.0.1", 0)
        services = node.DESCRIPTOR.services_by_name

        def export(handoff: str) -> None:
            exports = [Export(Destination(handoff, [pool.cache.part], False), pool.extent, [0] * len(pool.layers))]
            for layer in pool.layers:
                exporter.send(exports, layer)

        async with server.serving(
            {services["TransferService"]: sender, services["MemoryService"]: Frames(pool, worker)}
        ):
            with socket.create_server(("127.0.0.1", 0)) as listener:
                pipe.send((server.address, listener.getsockname(), pool.checksum()))
                connection, _ = listener.accept()
            while (handoff := await asyncio.to_thread(pipe.recv)) is not None:
                await (worker.run(export, handoff) if handoff else worker.run(connection.sendall, pool.bytes))

    asyncio.run(serve())


async def measure(pipe: Connection, tokens: int, shuffled: bool, turns: int) -> dict[str, float | None]:
    """In the decode process."""
    Worker(threads=1)  # For a node's settings of the interpreter.
    pool = Pool(tokens, 1 if shuffled else None)
    address, socket_address, checksum = await asyncio.to_thread(pipe.recv)
    connection = socket.create_connection(socket_address)
    peers = Peers()
    other = numpy.ones(pool.size, numpy.uint8)

    async def memcpy() -> None:
        pool.bytes[:] = other

    async def plain_socket() -> None:
        pipe.send("")
        unfilled = pool.bytes.data
        while unfilled:
            unfilled = unfilled[connection.recv_into(unfilled) :]

    async def frames() -> None:
        reader = FrameReader()
        layers = iter(pool.layers)
        async for message in peers.memory(address).fetch(node.FetchRequest()):
            for raw in reader.feed(message.frames):
                pool.cache.fill(next(layers), pool.slots, tensor_of(raw))

    def handoff_by(transport: str) -> Callable[[], Awaitable[None]]:
        reports: asyncio.Queue[Report] = asyncio.Queue()
        receiver = Receiver(peers, TransportOptions(transport))
        importer = Importer(pool.group, pool.cache, receiver, asyncio.get_running_loop(), reports.put_nowait)

        async def handoff() -> None:
            name = secrets.token_hex(8)
            importer.begin(Import(name, [Source(address, pool.cache.part)], pool.extent, 0))
            pipe.send(name)
            if error := (await reports.get()).error:
                raise SystemExit(error)

        return handoff

    handoffs = {NAMES[each]: handoff_by(NAMES[each]) for each in TransportOptions().allowed}
    for name, contender in (handoffs | {"frames": frames}).items():
        pool.cache.kv.zero_()
        await contender()
        if pool.checksum() != checksum:
            raise SystemExit(f"{name} delivered other KV than was sent")

    contenders = handoffs | {"frames": frames, "memcpy": memcpy, "socket": plain_socket}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, contender in contenders.items():
            began = time.perf_counter()
            await contender()
            seconds[name].append(time.perf_counter() - began)
    await peers.aclose()

    rates: dict[str, float | None] = dict.fromkeys(("grpc", "shared", "nixl"))
    rates |= {name: pool.size / median(each) / 1e9 for name, each in seconds.items()}
    for name, peer in (("shared", "memcpy"), ("nixl", "socket"), ("grpc", "frames")):
        rates[f"{name}_to_{peer}"] = rates[name] and rates[name] / rates[peer]
    return {"bytes": pool.size} | {name: rate and round(rate, 2) for name, rate in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--shuffled", action="store_true", help="no two blocks are neighbours, as in the worst case")
    arguments = parser.parse_args()
    prompt = (arguments.tokens, arguments.shuffled)
    pipe, other_end = multiprocessing.Pipe()
    prefill = multiprocessing.get_context("spawn").Process(target=send, args=(other_end, *prompt), daemon=True)
    prefill.start()
    other_end.close()
    try:
        print(json.dumps(asyncio.run(measure(pipe, *prompt, arguments.turns))))
    finally:
        pipe.send(None)
        prefill.join(10)


if __name__ == "__main__":
    main()
