"""One node behind a port."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msa_core.checkpoint import Checkpoint
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.rpc.server import Server
from msa_core.rpc.services import NodeService
from msa_core.settings import NodeSettings
from msa_core.tasks import running
from msa_server.launcher.roles import hosting
from msa_server.launcher.shutdown import Shutdown

_SERVICES = node.DESCRIPTOR.services_by_name
_HEALTH_SECONDS = 1.0


@dataclass(frozen=True)
class Endpoint:
    server: Server
    shutdown: Shutdown
    on_ready: Callable[[str], None]


async def serve_memory(endpoint: Endpoint, data: Path, shard: int, settings: NodeSettings) -> None:
    async with contextlib.aclosing(Peers(endpoint.server.tls)) as peers, hosting(settings, peers) as host:
        await _serve(endpoint, "MemoryService", host.memory(data, shard, settings))


async def serve_model(endpoint: Endpoint, role: str, checkpoint: Checkpoint, settings: NodeSettings) -> None:
    """`role` is prefill or decode."""
    async with contextlib.aclosing(Peers(endpoint.server.tls)) as peers, hosting(settings, peers) as host:
        model = await host.load(checkpoint)
        service = await host.prefill(model) if role == "prefill" else await host.decode(model)
        await _serve(endpoint, f"{role.title()}Service", service)


async def _serve(endpoint: Endpoint, name: str, service: NodeService) -> None:
    server = endpoint.server

    async def report_health() -> None:
        while True:
            await server.set_healthy(not (await service.info(node.InfoRequest())).status.problem)
            await asyncio.sleep(_HEALTH_SECONDS)

    async with server.serving({_SERVICES["NodeService"]: service, _SERVICES[name]: service}):
        async with running(report_health()):
            endpoint.on_ready(server.address)
            await endpoint.shutdown.wait()
        await server.drain(endpoint.shutdown.drain_seconds)
