"""Clusters inside the test's process, so that tests can look into the nodes."""

import asyncio
import contextlib
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from msa_core.engine.executor import Executor
from msa_core.engine.scheduler import Scheduler
from msa_core.engine.sequence import Status
from msa_core.errors import Unavailable
from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.rpc.server import Server
from msa_core.runtime.tasks import all_of, stream_of
from msa_core.settings import NodeSettings
from msa_server.client.connection import connect
from msa_server.client.uploading import put_requests
from msa_server.gateway.app import Gateway, open_gateway, shards_to_start
from msa_server.gateway.settings import GatewaySettings
from msa_server.launcher.layout import catalog_file, memory_folder
from msa_server.launcher.node import model_services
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
    # Opens one more gateway on the same catalog and nodes.
    another_gateway: Callable
    # These return the new node's address, which no gateway knows yet.
    start_replica: Callable
    start_decode: Callable
    # Another checkpoint's prefill and decode nodes. It returns their addresses, and what stops them.
    start_model: Callable

    @property
    def blocks_in_use(self):
        return sum(decode.engine.core.scheduler.pool.in_use for decode in self.decode)


@contextlib.asynccontextmanager
async def behind_port(service, *names):
    services = dict.fromkeys(("NodeService", *names), service)
    if hasattr(service, "sender"):
        services["TransferService"] = service.sender
    async with serving_node(services) as address:
        yield address


@contextlib.asynccontextmanager
async def serving_node(services):
    server = Server("127.0.0.1", 0)
    async with server.serving({node.DESCRIPTOR.services_by_name[name]: each for name, each in services.items()}):
        yield server.address


@contextlib.asynccontextmanager
async def serving(gateway):
    server = Server("127.0.0.1", 0)
    async with server.serving(dict.fromkeys(api.DESCRIPTOR.services_by_name.values(), gateway.guarded())):
        await server.set_healthy(True)
        yield server.address


@contextlib.asynccontextmanager
async def start_cluster(
    data,
    checkpoint=None,
    *,
    shards=1,
    replicas=1,
    prefill=1,
    decode=1,
    grpc=True,
    one_engine=False,
    corpus=None,
    catalog=None,
    other_models=False,
    gateway=(),
    mixed=0,
    spans=None,
    **settings,
):
    checkpoint, settings = checkpoint or tiny.checkpoint(), NodeSettings(**{"device": "cpu"} | settings)
    is_tiny = checkpoint.vocabulary == tiny.checkpoint().vocabulary
    gateway = {"encoders": tiny.ENCODERS if is_tiny else {}} | dict(gateway)
    gateway_settings = GatewaySettings(catalog or catalog_file(data), shards, other_models, **gateway)
    async with contextlib.AsyncExitStack() as stack:
        peers = await stack.enter_async_context(contextlib.aclosing(Peers()))
        # With `spans`, prefill and decode each have their own settings, weights and ranks.
        own = [replace(settings, threads=1, **span) for span in spans] if spans else [settings]
        host, *_ = hosts = [await stack.enter_async_context(hosting(each, peers)) for each in own]
        # Nodes that are started later must still outlive the gateway.
        ports = await stack.enter_async_context(contextlib.AsyncExitStack())
        models = await all_of(each.load(checkpoint) for each in hosts)
        nodes, addresses = {"Memory": [], "Prefill": [], "Decode": []}, []

        async def start(role, service):
            nodes[role].append(service)
            if grpc:
                addresses.append(await ports.enter_async_context(behind_port(service, f"{role}Service")))
            else:
                addresses.append(f"embedded:{len(addresses)}")
                peers.add(addresses[-1], service)
            return addresses[-1]

        async def start_replica(replica, shard):
            return await start("Memory", host.memory(memory_folder(data, replica), shard, settings))

        async def start_shard(shard):
            return [await start_replica(replica, shard) for replica in range(replicas)]

        async def start_decode(**changes):
            other = await ports.enter_async_context(hosting(replace(settings, **changes), peers))
            return await start("Decode", await other.decode(await other.load(checkpoint)))

        async def start_model(other):
            own = await ports.enter_async_context(contextlib.AsyncExitStack())
            guest = host.guest(settings, own)
            services = await guest.prefill_and_decode(await guest.load(other), alone=False)
            roles = zip(services, ("PrefillService", "DecodeService"), strict=True)
            return [await own.enter_async_context(behind_port(*role)) for role in roles], own.aclose

        def another_gateway(start_shard=None, model=checkpoint, **changes):
            return open_gateway(model, replace(gateway_settings, **changes), peers, addresses, start_shard)

        for replica, shard in itertools.product(range(replicas), await shards_to_start(gateway_settings)):
            await start_replica(replica, shard)
        if one_engine:
            for role, service in zip(("Prefill", "Decode"), await host.prefill_and_decode(models[0]), strict=True):
                await start(role, service)
        for _ in range(0 if one_engine else prefill):
            await start("Prefill", await hosts[0].prefill(models[0]))
        for _ in range(0 if one_engine else decode):
            await start("Decode", await hosts[-1].decode(models[-1]))
        for _ in range(mixed):
            both, others = await model_services(hosts[-1], "mixed", models[-1])
            nodes["Prefill"].append(others["Prefill"])
            nodes["Decode"].append(others["Decode"])
            services = {f"{name}Service": each for name, each in {"Node": both, **others}.items()}
            addresses.append(await ports.enter_async_context(serving_node(services)))
        client = gateway = await stack.enter_async_context(another_gateway(start_shard))
        address = ""
        if grpc:
            address = await stack.enter_async_context(serving(gateway))
            client = await stack.enter_async_context(connect(address, attempts=1))
        if corpus:
            await put(client, corpus)
        yield Cluster(
            client, gateway, address, *nodes.values(), another_gateway, start_replica, start_decode, start_model
        )


async def put(client, texts, bank="", background=False, **settings):
    """`texts` is a list, whose ids are its indices, or a dict by id. A text may be a (text, metadata) pair."""
    pairs = texts.items() if isinstance(texts, dict) else enumerate(texts)
    contents = ((id, *(text if isinstance(text, tuple) else (text, None))) for id, text in pairs)
    documents = [api.Document(id=str(id), text=text, metadata=metadata) for id, text, metadata in contents]
    requests = list(put_requests(bank, documents, api.BankSettings(**settings)))
    requests[0].background = background
    return await client.put_documents(stream_of(requests))


async def ask(client, question, **fields):
    return [event async for event in client.ask(api.AskRequest(question=question, **fields))][-1].answer


async def generate(client, **fields):
    return [event async for event in client.generate(api.GenerateRequest(**fields))][-1].completion


async def search(client, question, **fields):
    return (await client.search(api.SearchRequest(question=question, **fields))).hits


async def delete(client, *ids, bank=""):
    await client.delete_documents(api.DeleteDocumentsRequest(bank=bank, ids=ids))


async def compact(client, bank=""):
    return await client.compact_bank(api.CompactBankRequest(name=bank))


async def snapshot(client, bank=""):
    return b"".join([piece.data async for piece in client.snapshot_bank(api.SnapshotBankRequest(name=bank))])


async def restore(client, data, **fields):
    pieces = [api.RestoreBankRequest(data=data[start : start + 5000]) for start in range(0, len(data), 5000)]
    return (await client.restore_bank(stream_of([api.RestoreBankRequest(**fields), *pieces]))).bank


async def reindex(client, **fields):
    return (await client.reindex_bank(api.ReindexBankRequest(**fields))).bank


def hold(monkeypatch, service, name):
    """Makes a node's unary call wait. Returns an event that is set when one arrives, and the gate."""
    began, gate, call = asyncio.Event(), asyncio.Event(), getattr(service, name)

    async def held(*arguments):
        began.set()
        await gate.wait()
        return await call(*arguments)

    monkeypatch.setattr(service, name, held)
    return began, gate


def stall_prompts(monkeypatch):
    """Engines admit prompts, and never compute them."""
    runnable = Scheduler._runnable
    monkeypatch.setattr(Scheduler, "_runnable", lambda *a: [s for s in runnable(*a) if s.status is Status.DECODING])


def record_batches(monkeypatch):
    """The (role, layers, runs) of every forward pass for requests from now on."""
    batches, launch = [], Executor.launch

    def recording(executor, batch):
        role = "prefill" if executor._runner.layout.state_size else "decode"
        batches.append((role, batch.layers, list(batch.runs)))
        return launch(executor, batch)

    monkeypatch.setattr(Executor, "launch", recording)
    return batches


def one_by_one(message):
    """A feed's message as messages of one token or event each, in order."""
    for index in range(len(message.token_ids) + 1):
        for entry in message.events:
            if entry.after == index:
                yield node.FeedResponse(events=[node.FeedEvent(number=entry.number, event=entry.event)])
        if index < len(message.token_ids):
            yield node.FeedResponse(numbers=[message.numbers[index]], token_ids=[message.token_ids[index]])


def break_streams(patch, cluster, after, times=1):
    """The next feeds die when they have sent so many events or tokens in all. Returns the nodes called."""
    called, left = [], {"events": after, "deaths": times}

    def noting(decode, generate):
        return lambda requests: called.append(decode) or generate(requests)

    def breaking(feed):
        async def call(request):
            async with contextlib.aclosing(feed(request)) as messages:
                yield await anext(messages)
                async for message in messages:
                    for single in one_by_one(message):
                        left["events"] -= not any(entry.event.HasField("closed") for entry in single.events)
                        if left["events"] < 0 < left["deaths"]:
                            left["deaths"] -= 1
                            raise Unavailable("it died")
                        yield single

        return call

    for decode in cluster.decode:
        patch.setattr(decode, "generate", noting(decode, decode.generate))
        patch.setattr(decode, "feed", breaking(decode.feed))
    return called


async def stats(client):
    return await client.get_cache_stats(api.GetCacheStatsRequest())


async def listed(client, bank=""):
    pages = client.list_documents(api.ListDocumentsRequest(bank=bank))
    return {document.id: document.text async for page in pages for document in page.documents}


async def scores(client, question="anything", **fields):
    """Of every passage that can be found, by (id, number)."""
    return {(hit.id, hit.number): hit.score for hit in await search(client, question, limit=1000, **fields)}


async def bank_status(client, name="default"):
    return next(bank for bank in (await client.list_banks(api.ListBanksRequest())).banks if bank.name == name)


async def eventually(condition, seconds=20):
    """`condition` may be a coroutine function."""
    async with asyncio.timeout(seconds):
        while not (await outcome if inspect.isawaitable(outcome := condition()) else outcome):
            await asyncio.sleep(0.01)
