"""Every node in this process, called directly."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import chain, count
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
    model_settings = replace(settings, memory_fraction=settings.memory_fraction - bank_fraction)
    models: dict[Checkpoint, tuple[list[str], contextlib.AsyncExitStack]] = {}
    suffixes = chain([""], (f"-{number}" for number in count(2)))

    def add(name: str, service: object) -> str:
        peers.add(f"embedded:{name}", service)
        return f"embedded:{name}"

    async with hosting(model_settings, peers) as host:

        async def start_shard(shard: int) -> list[str]:
            return [add(f"memory-{shard}", host.memory(memory_folder(data, 0), shard, bank_settings))]

        async def start_model(model: Checkpoint) -> list[str]:
            async with contextlib.AsyncExitStack() as stack:
                guest = host.guest(model_settings if model is checkpoint else model_settings.for_another_model(), stack)
                prefill, decode = await guest.prefill_and_decode(await guest.load(model))
                suffix = next(suffixes)
                addresses = [add(f"prefill{suffix}", prefill), add(f"decode{suffix}", decode)]
                models[model] = (addresses, stack.pop_all())
            return addresses

        async def stop_model(model: Checkpoint) -> list[str]:
            addresses, stack = models.pop(model, ([], contextlib.AsyncExitStack()))
            await stack.aclose()
            for address in addresses:
                peers.remove(address)
            return addresses

        try:
            addresses = [address for shard in shards for address in await start_shard(shard)]
            yield Nodes(addresses + await start_model(checkpoint), start_shard, start_model, stop_model, host.failure)
        finally:
            for model in list(models):
                await stop_model(model)
