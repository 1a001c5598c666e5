"""`msa status`."""

import asyncio

from msa_core.errors import Unavailable
from msa_core.proto import api
from msa_server.cli.options.shared import Json, Target
from msa_server.cli.output.formats import print_json
from msa_server.cli.output.tables import print_banks, print_nodes, print_shards
from msa_server.cli.target import open_target, or_default_server
from msa_server.messages import fields
from msa_server.terminal import safe

_TIMEOUT_SECONDS = 15


async def status(*, as_json: Json = False, target: Target) -> None:
    """Show the nodes and the banks. With no flags, of the server on this machine's default port."""
    target = or_default_server(target)
    async with open_target(target) as gateway:
        try:
            response = await asyncio.wait_for(gateway.status(api.StatusRequest()), _TIMEOUT_SECONDS)
        except TimeoutError:
            raise Unavailable(f"{target.server} didn't answer in {_TIMEOUT_SECONDS} s; it may be starting") from None
    if as_json:
        print_json(fields(response))
        return

    changing = f", changing to {safe(response.next_model)}" if response.next_model else ""
    print(f"{safe(response.model)}{changing}: {'ready' if response.ready else 'not ready'}\n")
    print_nodes(response.nodes)
    for warning in response.warnings:
        print(f"\nwarning: {safe(warning)}")
    if any(shard.state != api.SHARD_STATE_ACTIVE for shard in response.shards):
        print()
        print_shards(response.shards)
    if response.banks:
        print()
        print_banks(response.banks)
