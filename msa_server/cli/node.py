"""`msa node memory`, `msa node prefill` and `msa node decode`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from msa_core.errors import MsaError, describe
from msa_core.rpc.server import Server
from msa_server.cli.commands import flag, serve_until_signal
from msa_server.cli.options import Host, ModelOptions, NodeOptions, Port, count
from msa_server.cli.output import say
from msa_server.launcher import supervision


@dataclass(frozen=True)
class Process:
    host: Host = "127.0.0.1"
    grpc_port: Port = 0
    supervised: Annotated[bool, flag("A launcher started this node.", "--supervised", hidden=True)] = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if not self.supervised:
            yield
            return
        supervision.die_with_launcher()
        try:
            yield
        except (MsaError, OSError) as error:
            supervision.report(error=describe(error))
            raise typer.Exit(1) from None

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

    async def run() -> None:
        server = Server(process.host, process.grpc_port)
        from msa_server.launcher.node import serve_memory

        await serve_memory(server, data.expanduser(), shard, node.settings(), process.announce)

    with process.running():
        serve_until_signal(run())


def prefill(*, process: Process, model: ModelOptions, node: NodeOptions) -> None:
    """Encode documents and prompts, and stream KV to decode nodes."""
    _run_model("prefill", process, model, node)


def decode(*, process: Process, model: ModelOptions, node: NodeOptions) -> None:
    """Generate tokens for many requests at once."""
    _run_model("decode", process, model, node)


def _run_model(role: str, process: Process, model: ModelOptions, node: NodeOptions) -> None:
    with process.running():
        checkpoint = model.open(node.device)

        async def run() -> None:
            server = Server(process.host, process.grpc_port)
            from msa_server.launcher.node import serve_model

            await serve_model(server, role, checkpoint, node.settings(), process.announce)

        serve_until_signal(run())
