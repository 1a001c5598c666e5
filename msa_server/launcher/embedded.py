"""Every node in this process, called directly."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from msa_core.checkpoint import Checkpoint
from msa_core.rpc.peers import Peers
from msa_core.settings import NodeSettings
from msa_server.launcher.layout import Nodes, memory_folder
from msa_server.launcher.roles import hosting

# The share of the process's device budget that goes to the bank.
_BANK_SHARE = 0.4


@contextlib.asynccontextmanager
async def embedded_nodes(
    checkpoint: Checkpoint, data: Path, settings: NodeSettings, shards: list[int], peers: Peers
) -> AsyncIterator[Nodes]:
    """Adds the nodes to `peers`."""
    bank_fraction = settings.memory_fraction * _BANK_SHARE
    bank_settings = replace(settings, memory_fraction=bank_fraction / len(shards))
    async with hosting(replace(settings, memory_fraction=settings.memory_fraction - bank_fraction), peers) as host:

        def add(name: str, service: object) -> str:
            peers.add(f"embedded:{name}", service)
            return f"embedded:{name}"

        async def start_shard(shard: int) -> list[str]:
            return [add(f"memory-{shard}", host.memory(memory_folder(data, 0), shard, bank_settings))]

        addresses = [address for shard in shards for address in await start_shard(shard)]
        prefill, decode = await host.prefill_and_decode(await host.load(checkpoint))
        addresses += [add("prefill", prefill), add("decode", decode)]
        yield Nodes(addresses, start_shard, host.failure)
