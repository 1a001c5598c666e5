"""Every node in this process, called directly."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from msa_core.checkpoint import Checkpoint
from msa_core.rpc.peers import Peers
from msa_core.settings import NodeSettings
from msa_server.launcher.layout import memory_folder
from msa_server.launcher.roles import hosting

# The share of the process's device budget that goes to the bank.
_BANK_SHARE = 0.4


@contextlib.asynccontextmanager
async def embedded_nodes(
    checkpoint: Checkpoint, data: Path, settings: NodeSettings, shards: int, peers: Peers
) -> AsyncIterator[list[str]]:
    """Adds the nodes to `peers`, and yields their addresses."""
    bank_fraction = settings.memory_fraction * _BANK_SHARE
    bank_settings = replace(settings, memory_fraction=bank_fraction / shards)
    async with hosting(replace(settings, memory_fraction=settings.memory_fraction - bank_fraction), peers) as host:
        nodes: dict[str, object] = {
            f"embedded:memory-{shard}": host.memory(memory_folder(data, 0), shard, bank_settings)
            for shard in range(shards)
        }
        model = await host.load(checkpoint)
        nodes["embedded:prefill"] = await host.prefill(model)
        nodes["embedded:decode"] = await host.decode(model)
        for address, service in nodes.items():
            peers.add(address, service)
        yield list(nodes)
