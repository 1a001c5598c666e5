"""Clusters inside the test's process, so that tests can look into the nodes."""

import asyncio
import contextlib
from dataclasses import dataclass

from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.rpc.server import Server
from msa_core.settings import NodeSettings
from msa_core.tasks import stream_of
from msa_server.client import connect, put_requests
from msa_server.gateway.service import Gateway, open_gateway
from msa_server.launcher.layout import memory_folder
from msa_server.launcher.roles import hosting
from msa_server.services import Api
from tests.support import tiny


@dataclass
class Cluster:
    api: Api
    gateway: Gateway
    address: str
    memory: list
    prefill: list
    decode: list

    @property
    def blocks_in_use(self):
        return sum(decode.engine.scheduler.blocks.in_use for decode in self.decode)


@contextlib.asynccontextmanager
async def behind_port(service, *names):
    server = Server("127.0.0.1", 0)
    async with server.serving({node.DESCRIPTOR.services_by_name[n]: service for n in ("NodeService", *names)}):
        yield server.address


@contextlib.asynccontextmanager
async def start_cluster(
    data, checkpoint=None, *, shards=1, replicas=1, prefill=1, decode=1, grpc=True, corpus=None, **settings
):
    checkpoint, settings = checkpoint or tiny.checkpoint(), NodeSettings(**{"device": "cpu"} | settings)
    async with contextlib.AsyncExitStack() as stack:
        peers = await stack.enter_async_context(contextlib.aclosing(Peers()))
        host = await stack.enter_async_context(hosting(settings, peers))
        model = await host.load(checkpoint)
        nodes = {
            "Memory": [
                host.memory(memory_folder(data, r), s, settings) for r in range(replicas) for s in range(shards)
            ],
            "Prefill": [await host.prefill(model) for _ in range(prefill)],
            "Decode": [await host.decode(model) for _ in range(decode)],
        }
        addresses = []
        for role, services in nodes.items():
            for service in services:
                if grpc:
                    addresses.append(await stack.enter_async_context(behind_port(service, f"{role}Service")))
                else:
                    addresses.append(f"embedded:{len(addresses)}")
                    peers.add(addresses[-1], service)
        client = gateway = await stack.enter_async_context(open_gateway(checkpoint, data, peers, addresses, shards))
        address = ""
        if grpc:
            server = Server("127.0.0.1", 0)
            await stack.enter_async_context(
                server.serving(dict.fromkeys(api.DESCRIPTOR.services_by_name.values(), gateway))
            )
            await server.set_healthy(True)
            client, address = await stack.enter_async_context(connect(server.address)), server.address
        if corpus:
            await put(client, corpus)
        yield Cluster(client, gateway, address, *nodes.values())


async def put(client, texts, bank="", background=False, **settings):
    """`texts` is a list, whose ids are its indices, or a dict by id."""
    pairs = texts.items() if isinstance(texts, dict) else enumerate(texts)
    documents = [api.Document(id=str(id), text=text) for id, text in pairs]
    requests = list(put_requests(bank, documents, api.BankSettings(**settings)))
    requests[0].background = background
    return await client.put_documents(stream_of(requests))


async def ask(client, question, **fields):
    return [event async for event in client.ask(api.AskRequest(question=question, **fields))][-1].answer


async def generate(client, **fields):
    return [event async for event in client.generate(api.GenerateRequest(**fields))][-1].completion


async def search(client, question, **fields):
    return (await client.search(api.SearchRequest(question=question, **fields))).hits


async def eventually(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)
