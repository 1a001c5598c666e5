"""A gateway behind its ports, from start-up to drain."""

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TypeAlias

from msa_core.errors import InvalidArgument, Unavailable
from msa_core.proto import api
from msa_core.rpc.server import Server, is_loopback, listen
from msa_core.runtime.tasks import all_of, first_of, running
from msa_server.cli import loading
from msa_server.cli.options.flags import flag
from msa_server.cli.options.security import EdgeTls, Insecure
from msa_server.cli.options.shared import BankOptions, DrainSeconds, Host, Port
from msa_server.cli.options.telemetry import Telemetry
from msa_server.client.reindexing import reindex_outdated
from msa_server.files.corpus import Corpus
from msa_server.launcher.shutdown import DRAIN_SECONDS, Shutdown
from msa_server.services import DEFAULT_PORT
from msa_server.terminal import say

if TYPE_CHECKING:
    from msa_server.gateway.app import Gateway
    from msa_server.http.server import HttpServer

Opening: TypeAlias = Callable[[], AbstractAsyncContextManager["Gateway"]]

_HEALTH_SECONDS = 0.2
_HTTP_PORT = 8000


@dataclass(frozen=True)
class Listening:
    tls: EdgeTls
    telemetry: Telemetry
    host: Host = "127.0.0.1"
    grpc_port: Port = DEFAULT_PORT
    http: Annotated[bool, flag("Serve the web page, the OpenAI API and REST.")] = True
    http_port: Annotated[int | None, flag(f"Their port. Default: {_HTTP_PORT}, or a free one if that is taken.")] = None
    http_host: Annotated[
        list[str] | None, flag("A DNS name that a server without keys is called by. May be repeated.", metavar="NAME")
    ] = None
    insecure: Insecure = False
    drain_seconds: DrainSeconds = DRAIN_SECONDS

    def require_free(self) -> None:
        """So that a busy port or a bad certificate fails before a model downloads."""
        self.tls.open()
        if self.http_port is not None and not self.http:
            raise InvalidArgument("--http-port can't go with --no-http")
        if self.http_port and self.http_port == self.grpc_port:
            raise InvalidArgument(f"--grpc-port and --http-port are both {self.grpc_port}")
        ports = (self.grpc_port, self.http_port or 0, self.telemetry.metrics_port or 0)
        for port in ports if is_loopback(self.host) else ():
            listen(self.host, port).close()

    def serve(self, opening: Opening, corpus: Corpus | None, bank: BankOptions, reindexes: bool) -> None:
        shutdown = Shutdown(self.drain_seconds)

        async def run() -> None:
            async with contextlib.AsyncExitStack() as stack:
                gateway = await stack.enter_async_context(opening())
                gateway.default_bank, gateway.has_corpus = bank.bank, corpus is not None
                server = await self._listen(gateway, stack)
                http = [await self._listen_http(gateway, server, stack)] if self.http else []
                await self._listen_for_probes(gateway, stack)
                say(f"Serving gRPC on {server.address}")
                async with (
                    running(_report_health(gateway, server)),
                    running(_start_up(gateway, corpus, bank, reindexes)) as starting,
                    running(first_of([shutdown.wait(), gateway.nodes_failure()])) as told,
                ):
                    await asyncio.wait([starting, told], return_when=asyncio.FIRST_COMPLETED)
                    if not told.done():
                        await starting
                    await told
                gateway.draining = True
                await all_of([server.drain(self.drain_seconds), *(web.drain(self.drain_seconds) for web in http)])

        shutdown.serve(run)

    async def _listen(self, gateway: "Gateway", stack: contextlib.AsyncExitStack) -> Server:
        gateway.keyring.required = not (is_loopback(self.host) or self.insecure)
        if gateway.keyring.required and not len(gateway.keyring):
            raise InvalidArgument(
                f"a gateway on {self.host} would let anybody in; run `msa key create` first, or give --insecure"
            )
        server = Server(self.host, self.grpc_port, self.tls.open())
        if not (is_loopback(self.host) or server.tls):
            say("warning: without --tls-cert, keys and text cross the network unencrypted")
        gateway.address, gateway.starting = server.address, True
        services = dict.fromkeys(api.DESCRIPTOR.services_by_name.values(), gateway.guarded())
        await stack.enter_async_context(server.serving(services))
        return server

    async def _listen_for_probes(self, gateway: "Gateway", stack: contextlib.AsyncExitStack) -> None:
        from msa_core.telemetry.probes import serving_probes
        from msa_server.gateway.probed import ProbedGateway

        if listener := self.telemetry.listen(self.host):
            await stack.enter_async_context(serving_probes(listener, ProbedGateway(gateway)))

    async def _listen_http(self, gateway: "Gateway", grpc: Server, stack: contextlib.AsyncExitStack) -> "HttpServer":
        from msa_server.http.server import HttpServer

        try:
            listener = listen(self.host, _HTTP_PORT if self.http_port is None else self.http_port)
        except Unavailable:
            if self.http_port is not None:
                raise
            listener = listen(self.host, 0)
        server = HttpServer(gateway, stack.enter_context(listener), grpc.tls, self.http_host or ())
        await stack.enter_async_context(server.serving())
        say(f"Serving HTTP on port {listener.getsockname()[1]}; the web page is at {server.url}")
        return server


async def _start_up(gateway: "Gateway", corpus: Corpus | None, bank: BankOptions, reindexes: bool) -> None:
    while gateway.cluster.gap():
        await asyncio.sleep(_HEALTH_SECONDS)
    if reindexes:
        await reindex_outdated(gateway, bank.bank, bank.settings(), say)
    await gateway.await_shards()
    if corpus:
        await loading.preload(gateway, corpus, bank)
    await gateway.models.current.warmer.warm()
    gateway.starting = False
    named = f" --bank {bank.given_bank}" if bank.given_bank else ""
    say(f'Ready. Try: msa ask --server {gateway.address}{named} "your question"')


async def _report_health(gateway: "Gateway", server: Server) -> None:
    """Healthy means that it can answer, even if only from what has loaded so far."""
    reported = None
    while True:
        gap = gateway.cluster.gap()
        await server.set_healthy(gap is None)
        problems = [member.status.problem for member in gateway.models.members if member.mismatched]
        problems += gateway.warnings()
        if (news := [str(gap)] if gap else problems) != reported:
            for problem in news:
                say(f"warning: {problem}")
            reported = news
        await asyncio.sleep(_HEALTH_SECONDS)
