"""One node behind a port."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from msa_core.checkpoint import Checkpoint
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.rpc.server import Server
from msa_core.settings import NodeSettings
from msa_server.launcher.roles import hosting

_SERVICES = node.DESCRIPTOR.services_by_name


async def serve_memory(
    server: Server, data: Path, shard: int, settings: NodeSettings, on_ready: Callable[[str], None]
) -> None:
    async with contextlib.aclosing(Peers()) as peers, hosting(settings, peers) as host:
        await _serve(server, "MemoryService", host.memory(data, shard, settings), on_ready)


async def serve_model(
    server: Server, role: str, checkpoint: Checkpoint, settings: NodeSettings, on_ready: Callable[[str], None]
) -> None:
    """`role` is prefill or decode."""
    async with contextlib.aclosing(Peers()) as peers, hosting(settings, peers) as host:
        model = await host.load(checkpoint)
        service = await (host.prefill(model) if role == "prefill" else host.decode(model))
        await _serve(server, f"{role.title()}Service", service, on_ready)


async def _serve(server: Server, name: str, service: object, on_ready: Callable[[str], None]) -> None:
    async with server.serving({_SERVICES["NodeService"]: service, _SERVICES[name]: service}):
        await server.set_healthy(True)
        on_ready(server.address)
        await asyncio.Event().wait()
