"""A whole cluster on this machine, with its gateway in this process."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from msa_core.checkpoint import Checkpoint
from msa_core.rpc.peers import Peers
from msa_core.runtime.folders import close_to_others
from msa_core.settings import NodeSettings
from msa_server.gateway.app import Gateway, open_gateway, shards_to_start
from msa_server.gateway.settings import GatewaySettings
from msa_server.launcher.layout import Layout, catalog_file
from msa_server.launcher.processes import node_processes


@contextlib.asynccontextmanager
async def local_cluster(
    checkpoint: Checkpoint, data: Path, gateway_settings: GatewaySettings, settings: NodeSettings, layout: Layout
) -> AsyncIterator[Gateway]:
    _close_to_others(data)
    shards = await shards_to_start(gateway_settings)
    async with contextlib.aclosing(Peers(secret=layout.secret)) as peers:
        if layout.embedded:
            from msa_server.launcher.embedded import embedded_nodes  # Only now is torch needed here.

            settings = replace(settings, device=layout.devices[0]) if layout.devices else settings
            starting = embedded_nodes(checkpoint, data, settings, shards, peers)
        else:
            starting = node_processes(checkpoint, data, settings, layout, shards)
        async with (
            starting as nodes,
            open_gateway(checkpoint, gateway_settings, peers, nodes.addresses, nodes.start_shard, nodes) as gateway,
        ):
            if gap := gateway.cluster.gap():
                raise gap
            gateway.owns_nodes = True
            gateway.nodes_failure = nodes.failure or gateway.nodes_failure
            yield gateway
            await gateway.purge_before_stopping()


def _close_to_others(data: Path) -> None:
    """The folder itself stays as it is if the user keeps other things there."""
    memory = data / "memory"
    close_to_others(memory, *memory.glob("replica-*"), *memory.glob("replica-*/shard-*"))
    if all(path == memory or path.name.startswith(catalog_file(data).name) for path in data.glob("*")):
        close_to_others(data)
