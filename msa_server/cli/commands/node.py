"""`msa node memory`, `msa node prefill`, `msa node decode` and `msa node mixed`."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from msa_core.checkpoint import Checkpoint
from msa_core.errors import InvalidArgument, MsaError, describe
from msa_core.rpc.server import Server, is_loopback
from msa_core.settings import NodeSettings
from msa_server.cli.options.flags import flag
from msa_server.cli.options.security import Insecure, NodeSecurity
from msa_server.cli.options.shared import DrainSeconds, Host, ModelOptions, NodeOptions, Port, StageLayers, count
from msa_server.cli.options.telemetry import Telemetry
from msa_server.launcher import supervision
from msa_server.launcher.endpoint import Endpoint
from msa_server.launcher.shutdown import DRAIN_SECONDS, Shutdown
from msa_server.launcher.site import Site
from msa_server.launcher.torchrun import World
from msa_server.terminal import say


@dataclass(frozen=True)
class RankOptions:
    tp: Annotated[int, count("Processes that share each layer, on --device and the devices after it.")] = 1
    pp: Annotated[int, count("Pipeline stages, each of --tp processes.")] = 1
    stage_layers: StageLayers = None
    cleartext_ranks: Annotated[
        bool, flag("With TLS: let ranks on several hosts exchange tensors unencrypted.", "--cleartext-ranks")
    ] = False

    def applied_to(self, settings: NodeSettings) -> NodeSettings:
        return replace(settings, tp=self.tp, pp=self.pp, stage_layers=self.stage_layers)


@dataclass(frozen=True)
class Process:
    security: NodeSecurity
    telemetry: Telemetry
    host: Host = "127.0.0.1"
    insecure: Insecure = False
    drain_seconds: DrainSeconds = DRAIN_SECONDS
    grpc_port: Port = 0
    supervised: Annotated[bool, flag("A launcher started this node.", "--supervised", hidden=True)] = False

    @contextlib.contextmanager
    def running(self, role: str) -> Iterator[None]:
        self.telemetry.start(role)
        if not self.supervised:
            yield
            return
        supervision.die_with_launcher()
        try:
            yield
        except (MsaError, OSError) as error:
            supervision.report(error=describe(error))
            raise typer.Exit(1) from None

    def site(self) -> Site:
        return Site(self.host, self.security.open(), self.security.node_secret.strip())

    def serve(self, site: Site, serving: Callable[[Endpoint], Coroutine[Any, Any, None]]) -> None:
        shutdown = Shutdown(self.drain_seconds)

        async def run() -> None:
            server = Server(site.host, self.grpc_port, site.tls, site.secret)
            await serving(Endpoint(site, server, self.telemetry.listen(self.host), shutdown, self.announce))

        shutdown.serve(run)

    def __post_init__(self) -> None:
        if not (self.security.open() or is_loopback(self.host) or self.insecure):
            raise InvalidArgument(
                f"a node on {self.host} would let anybody in; give --node-cert, --node-key and --node-ca, or --insecure"
            )

    def announce(self, address: str) -> None:
        if self.supervised:
            supervision.report(address=address)
        else:
            say(f"Serving gRPC on {address}")


def memory(
    *,
    data: Annotated[Path, flag("Where this replica's segments are kept.")],
    shard: Annotated[int, count("Which shard it serves, from 0.", 0)] = 0,
    process: Process,
    node: NodeOptions,
) -> None:
    """Hold one replica of one shard of every bank, and score routing queries."""

    async def run(endpoint: Endpoint) -> None:
        from msa_server.launcher.node import serve_memory

        await serve_memory(endpoint, data.expanduser(), shard, node.settings())

    with process.running("memory"):
        process.serve(process.site(), run)


def prefill(*, ranks: RankOptions, process: Process, model: ModelOptions, node: NodeOptions) -> None:
    """Encode documents and prompts, and send KV to decode nodes."""
    _run_model("prefill", ranks, process, model, node)


def decode(*, ranks: RankOptions, process: Process, model: ModelOptions, node: NodeOptions) -> None:
    """Generate tokens for many requests at once."""
    _run_model("decode", ranks, process, model, node)


def mixed(*, ranks: RankOptions, process: Process, model: ModelOptions, node: NodeOptions) -> None:
    """Prefill and decode on one engine, so that a short prompt needs no handoff."""
    _run_model("mixed", ranks, process, model, node)


def _run_model(role: str, ranks: RankOptions, process: Process, model: ModelOptions, node: NodeOptions) -> None:
    settings = ranks.applied_to(node.settings())
    with process.running(role):
        world = None if process.supervised else World.from_variables(os.environ, ranks.tp * ranks.pp)
        site = replace(process.site(), world=world)
        if world and not is_loopback(world.own_host()):
            site.require_consent(ranks.cleartext_ranks, process.insecure)
        checkpoint = model.open(settings.device)

        async def lead(endpoint: Endpoint) -> None:
            from msa_server.launcher.node import serve_model

            await serve_model(endpoint, role, checkpoint, settings)

        if world and world.rank:
            _follow(checkpoint, settings, site, process.drain_seconds)
        else:
            process.serve(site, lead)


def _follow(checkpoint: Checkpoint, settings: NodeSettings, site: Site, drain_seconds: float) -> None:
    """After SIGTERM it goes on while the first rank drains, which ends it."""

    async def run() -> None:
        from msa_server.launcher.node import serve_rank

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, loop.call_later, drain_seconds, os._exit, 0)
        loop.add_signal_handler(signal.SIGINT, os._exit, 130)
        try:
            await serve_rank(checkpoint, settings, site)
        except Exception as error:
            say(f"error: {describe(error)}")
            os._exit(1)
        os._exit(0)  # Its threads may be waiting for other ranks.

    asyncio.run(run())
