"""`msa serve` and `msa gateway`."""

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_core.rpc.peers import Peers
from msa_core.rpc.server import Server, listen
from msa_core.tasks import running
from msa_server.cli import loading, upkeep
from msa_server.cli.commands import flag, serve_until_signal
from msa_server.cli.options import BankOptions, Catalog, Host, LocalOptions, ModelOptions, Port, count
from msa_server.cli.output import say
from msa_server.files.corpus import Corpus
from msa_server.files.extraction import read_plain
from msa_server.files.opening import open_file
from msa_server.gateway.settings import GatewaySettings
from msa_server.launcher.layout import Layout, catalog_file
from msa_server.services import DEFAULT_PORT

if TYPE_CHECKING:
    from msa_server.gateway.service import Gateway

_HEALTH_SECONDS = 0.2

Reindex = Annotated[bool, flag("Encode again the banks of another model, instead of refusing to start.", "--reindex")]

SystemPrompts = Annotated[
    list[Path] | None,
    flag("A file with a system message that requests will use, to keep cached. May be repeated.", metavar="FILE"),
]


@dataclass(frozen=True)
class Listening:
    host: Host = "127.0.0.1"
    grpc_port: Port = DEFAULT_PORT
    http_port: Annotated[int | None, flag("A port for GET /health.")] = None

    def require_free(self) -> None:
        """So that a busy port fails before a model downloads."""
        if self.http_port and self.http_port == self.grpc_port:
            raise InvalidArgument(f"--grpc-port and --http-port are both {self.grpc_port}")
        for port in (self.grpc_port, self.http_port or 0):
            listen(self.host, port).close()


def serve(
    *,
    listening: Listening,
    memory: Annotated[
        int | None, count("Memory shards. This, or any of the next three, gives a process per node.")
    ] = None,
    replicas: Annotated[int | None, count("Replicas of each shard.")] = None,
    prefill: Annotated[int | None, count("Prefill nodes.")] = None,
    decode: Annotated[int | None, count("Decode nodes.")] = None,
    devices: Annotated[str, flag("Devices to deal to the nodes, such as 0,1 or cuda:0,cuda:1.")] = "",
    reindex: Reindex = False,
    cache_system_prompt: SystemPrompts = None,
    local: LocalOptions,
) -> None:
    """Serve a whole cluster on this machine."""
    from msa_server.launcher.local import local_cluster

    names = tuple(f"cuda:{name}" if name.isdecimal() else name for name in devices.replace(",", " ").split())
    layout = Layout(replicas, prefill, decode, names, embedded=not (memory or replicas or prefill or decode))
    if layout.embedded and len(names) > 1:
        raise InvalidArgument("several --devices need a process per node: add --memory, --prefill or --decode")
    listening.require_free()
    system_prompts = _read_prompts(cache_system_prompt)
    corpus = loading.open_corpora([local.corpus])[0] if local.corpus else None
    checkpoint = local.model.open(names[0] if names else local.node.device)
    data = local.data_folder(checkpoint)
    say(f"Loading {checkpoint.name}; banks are kept in {data}")
    settings = replace(local.gateway_settings(data, memory, reindex), system_prompts=system_prompts)
    opening = partial(local_cluster, checkpoint, data, settings, local.node.settings(), layout)
    serve_until_signal(_serve(listening, opening, corpus, local.bank))


def gateway(
    *,
    nodes: Annotated[str, flag("Every node's HOST:PORT, with commas between. Each tells its own role.")],
    data: Annotated[Path | None, flag("Where the SQLite catalog is kept.")] = None,
    catalog: Catalog = None,
    shards: Annotated[int | None, count("How many shards there are. Default: as in the catalog, or 1.")] = None,
    reindex: Reindex = False,
    cache_system_prompt: SystemPrompts = None,
    corpus: Annotated[Path | None, flag("A folder or a file that the bank should follow.")] = None,
    listening: Listening,
    model: ModelOptions,
    bank: BankOptions,
) -> None:
    """Run a gateway for nodes that run elsewhere."""
    from msa_server.gateway.service import open_gateway

    location = catalog or (data and catalog_file(data.expanduser()))
    if not location:
        raise InvalidArgument("a gateway needs a catalog: give --data for SQLite, or --catalog for PostgreSQL")
    settings = GatewaySettings(location, shards, reindex, _read_prompts(cache_system_prompt))
    listening.require_free()
    documents = loading.open_corpora([corpus])[0] if corpus else None
    checkpoint, addresses = model.open(), nodes.replace(",", " ").split()

    async def run() -> None:
        async with contextlib.aclosing(Peers()) as peers:
            await _serve(listening, lambda: open_gateway(checkpoint, settings, peers, addresses), documents, bank)

    serve_until_signal(run())


def _read_prompts(paths: list[Path] | None) -> tuple[str, ...]:
    """Without the line break at a file's end, as a shell's $(cat FILE) gives it."""
    prompts = []
    for path in paths or ():
        with open_file(path.expanduser()) as file:
            prompts.append(read_plain(file).text.rstrip("\r\n"))
        if not prompts[-1].strip():
            raise InvalidArgument(f"the system prompt in {path} is empty")
    return tuple(prompts)


async def _serve(
    listening: Listening,
    open_gateway: Callable[[], AbstractAsyncContextManager["Gateway"]],
    corpus: Corpus | None,
    bank: BankOptions,
) -> None:
    async with contextlib.AsyncExitStack() as stack:
        gateway = await stack.enter_async_context(open_gateway())
        server = Server(listening.host, listening.grpc_port)
        gateway.address, gateway.starting = server.address, True
        await stack.enter_async_context(
            server.serving(dict.fromkeys(api.DESCRIPTOR.services_by_name.values(), gateway))
        )
        await stack.enter_async_context(running(_report_health(gateway, server)))
        if listening.http_port is not None:
            from msa_server.gateway.http import serving_http

            listener = stack.enter_context(listen(listening.host, listening.http_port))
            await stack.enter_async_context(serving_http(gateway, listener))
            say(f"Serving HTTP on port {listener.getsockname()[1]}")
        say(f"Serving gRPC on {server.address}")

        while gateway.cluster.gap():
            await asyncio.sleep(_HEALTH_SECONDS)
        for stored in (await gateway.list_banks(api.ListBanksRequest())).banks:
            if stored.needs_reindex:
                request = api.ReindexBankRequest(name=stored.name, settings=bank.settings())
                say(upkeep.summary(await upkeep.rebuild(gateway, request)))
        if corpus:
            await loading.preload(gateway, corpus, bank)
        await gateway.warmer.warm()
        gateway.starting = False
        say(f'Ready. Try: msa ask --server {server.address} "your question"')
        await asyncio.Event().wait()


async def _report_health(gateway: "Gateway", server: Server) -> None:
    """Healthy means that it can answer, even if only from what has loaded so far."""
    reported = None
    while True:
        gap = gateway.cluster.gap()
        await server.set_healthy(gap is None)
        problems = [member.status.problem for member in gateway.cluster.members if member.mismatched]
        if (news := [str(gap)] if gap else problems) != reported:
            for problem in news:
                say(f"warning: {problem}")
            reported = news
        await asyncio.sleep(_HEALTH_SECONDS)
