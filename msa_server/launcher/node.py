"""One node behind a port."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msa_core.checkpoint import Checkpoint
from msa_core.proto import node
from msa_core.rpc.services import NodeService
from msa_core.runtime.tasks import first_of, running
from msa_core.settings import NodeSettings
from msa_core.telemetry.node_metrics import exposition
from msa_core.telemetry.probes import serving_probes
from msa_server.launcher.endpoint import Endpoint
from msa_server.launcher.roles import hosting

_SERVICES = node.DESCRIPTOR.services_by_name
_HEALTH_SECONDS = 1.0


@dataclass
class _Probed:
    service: NodeService
    has_caught_up: Callable[[], bool] = lambda: True
    draining: bool = False

    async def is_live(self) -> bool:
        return not (await self.service.info(node.InfoRequest())).status.problem

    async def is_ready(self) -> bool:
        return not self.draining and self.has_caught_up() and await self.is_live()

    async def metrics(self) -> bytes:
        return exposition([(await self.service.info(node.InfoRequest())).status])


async def serve_memory(endpoint: Endpoint, data: Path, shard: int, settings: NodeSettings) -> None:
    async with contextlib.aclosing(endpoint.peers()) as peers, hosting(settings, peers) as host:
        memory = host.memory(data, shard, settings)
        await memory.load()
        probed = _Probed(memory, lambda: memory.readiness.is_ready)
        await first_of([_serve(endpoint, "MemoryService", probed), host.failure()])


async def serve_model(endpoint: Endpoint, role: str, checkpoint: Checkpoint, settings: NodeSettings) -> None:
    """`role` is prefill or decode."""
    async with contextlib.aclosing(endpoint.peers()) as peers, hosting(settings, peers) as host:
        model = await host.load(checkpoint)
        service = await host.prefill(model) if role == "prefill" else await host.decode(model)
        await first_of([_serve(endpoint, f"{role.title()}Service", _Probed(service)), host.failure()])


async def _serve(endpoint: Endpoint, name: str, probed: _Probed) -> None:
    server = endpoint.server

    async def report_health() -> None:
        while True:
            await server.set_healthy(await probed.is_ready())
            await asyncio.sleep(_HEALTH_SECONDS)

    async with (
        server.serving(dict.fromkeys((_SERVICES["NodeService"], _SERVICES[name]), probed.service)),
        serving_probes(endpoint.probes, probed) if endpoint.probes else contextlib.nullcontext(),
    ):
        async with running(report_health()):
            endpoint.on_ready(server.address)
            await endpoint.shutdown.wait()
        probed.draining = True
        await server.drain(endpoint.shutdown.drain_seconds)
