"""One node behind a port."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from msa_core.checkpoint import Checkpoint
from msa_core.distributed.meeting import Meeting
from msa_core.models.loader import Model
from msa_core.proto import node
from msa_core.rpc.services import NodeService
from msa_core.runtime.device import pick_devices
from msa_core.runtime.tasks import first_of, running
from msa_core.settings import NodeSettings
from msa_core.telemetry.node_metrics import exposition
from msa_core.telemetry.probes import serving_probes
from msa_server.launcher.both_roles import BothRoles
from msa_server.launcher.endpoint import Endpoint
from msa_server.launcher.rank import follow, in_daemon
from msa_server.launcher.roles import Host, hosting
from msa_server.launcher.site import Site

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
        info = await self.service.info(node.InfoRequest())
        others = [await self.service.info(node.InfoRequest(as_prefill=True))] if info.both_roles else []
        return exposition([each.status for each in (info, *others)])


async def serve_memory(endpoint: Endpoint, data: Path, shard: int, settings: NodeSettings) -> None:
    async with contextlib.aclosing(endpoint.peers()) as peers, hosting(settings, peers, endpoint.site) as host:
        memory = host.memory(data, shard, settings)
        await memory.load()
        probed = _Probed(memory, lambda: memory.readiness.is_ready)
        await first_of([_serve(endpoint, {"Memory": memory, "Transfer": memory.sender}, probed), host.failure()])


async def serve_model(endpoint: Endpoint, role: str, checkpoint: Checkpoint, settings: NodeSettings) -> None:
    """`role` is prefill, decode or mixed."""
    async with contextlib.aclosing(endpoint.peers()) as peers, hosting(settings, peers, endpoint.site) as host:
        service, others = await model_services(host, role, await host.load(checkpoint))
        await first_of([_serve(endpoint, others, _Probed(service)), host.failure()])


async def model_services(host: Host, role: str, model: Model) -> tuple[NodeService, dict[str, object]]:
    """Its NodeService, and its other services by name."""
    if role == "prefill":
        prefill = await host.prefill(model)
        return prefill, {"Prefill": prefill, "Transfer": prefill.sender}
    if role == "decode":
        decode = await host.decode(model)
        return decode, {"Decode": decode}
    prefill, decode = await host.prefill_and_decode(model, alone=False)
    return BothRoles(prefill, decode), {"Prefill": prefill, "Transfer": prefill.sender, "Decode": decode}


async def serve_rank(checkpoint: Checkpoint, settings: NodeSettings, site: Site) -> None:
    """A further rank that somebody else has started."""
    world = site.world
    assert world
    device = pick_devices(settings.device, world.local_size)[world.local_rank]
    meeting = Meeting(await in_daemon(world.open_store), world.rank, world.size, world.own_host(), site.ranks_secret)
    await follow(checkpoint, replace(settings, device=str(device)), site, meeting)


async def _serve(endpoint: Endpoint, services: dict[str, object], probed: _Probed) -> None:
    server = endpoint.server

    async def report_health() -> None:
        while True:
            await server.set_healthy(await probed.is_ready())
            await asyncio.sleep(_HEALTH_SECONDS)

    async with (
        server.serving(
            {_SERVICES[f"{name}Service"]: each for name, each in {"Node": probed.service, **services}.items()}
        ),
        serving_probes(endpoint.probes, probed) if endpoint.probes else contextlib.nullcontext(),
    ):
        async with running(report_health()):
            endpoint.on_ready(server.address)
            await endpoint.shutdown.wait()
        probed.draining = True
        await server.drain(endpoint.shutdown.drain_seconds)
