"""`msa node memory`, `msa node prefill` and `msa node decode`."""

import contextlib
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from msa_core.errors import InvalidArgument, MsaError, describe
from msa_core.rpc.server import Server
from msa_core.settings import NodeSettings
from msa_server.cli.options.flags import flag
from msa_server.cli.options.security import Insecure, NodeSecurity, is_loopback
from msa_server.cli.options.shared import DrainSeconds, Host, ModelOptions, NodeOptions, Port, count
from msa_server.cli.options.telemetry import Telemetry
from msa_server.launcher import supervision
from msa_server.launcher.endpoint import Endpoint
from msa_server.launcher.shutdown import DRAIN_SECONDS, Shutdown
from msa_server.terminal import say

Degree = Annotated[int, count("Processes that share the layers, on --device and the devices after it.")]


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

    def serve(self, serving: Callable[[Endpoint], Coroutine[Any, Any, None]]) -> None:
        shutdown, tls = Shutdown(self.drain_seconds), self.security.open()

        async def run() -> None:
            server = Server(self.host, self.grpc_port, tls, self.security.node_secret.strip())
            await serving(Endpoint(server, self.telemetry.listen(self.host), shutdown, self.announce))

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
        process.serve(run)


def prefill(*, tp: Degree = 1, process: Process, model: ModelOptions, node: NodeOptions) -> None:
    """Encode documents and prompts, and stream KV to decode nodes."""
    _run_model("prefill", process, model, replace(node.settings(), tp=tp))


def decode(*, tp: Degree = 1, process: Process, model: ModelOptions, node: NodeOptions) -> None:
    """Generate tokens for many requests at once."""
    _run_model("decode", process, model, replace(node.settings(), tp=tp))


def _run_model(role: str, process: Process, model: ModelOptions, settings: NodeSettings) -> None:
    with process.running(role):
        checkpoint = model.open(settings.device)

        async def run(endpoint: Endpoint) -> None:
            from msa_server.launcher.node import serve_model

            await serve_model(endpoint, role, checkpoint, settings)

        process.serve(run)
