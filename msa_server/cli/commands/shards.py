"""`msa shard ls`, `msa shard add` and `msa shard drain`."""

from collections.abc import Iterable
from typing import Annotated

import typer

from msa_core.proto import api
from msa_server.cli.options.flags import flag
from msa_server.cli.options.shared import Background, Json, Target
from msa_server.cli.output.formats import print_json
from msa_server.cli.output.tables import print_shards
from msa_server.cli.target import open_target, or_default_server, require_server
from msa_server.messages import fields
from msa_server.services import Api


async def ls(*, as_json: Json = False, target: Target) -> None:
    """List the shards. With no flags, of the server on this machine's default port."""
    async with open_target(or_default_server(target)) as gateway:
        await _show(gateway, None, as_json)


async def add(
    *,
    nodes: Annotated[str, flag("Its replicas' HOST:PORT, with commas between. `msa serve` starts its own.")] = "",
    background: Background = False,
    as_json: Json = False,
    target: Target,
) -> None:
    """Put another shard into service, and move passages onto it until the shards are even."""
    require_server(target := or_default_server(target), background)
    async with open_target(target) as gateway:
        request = api.AddShardRequest(nodes=nodes.replace(",", " ").split(), background=background)
        await _show(gateway, [(await gateway.add_shard(request)).shard], as_json)


async def drain(
    *,
    shard: Annotated[int, typer.Argument(help="Its number.", min=0, max=2**31 - 1)],
    background: Background = False,
    as_json: Json = False,
    target: Target,
) -> None:
    """Move every passage off a shard. Once it is drained, its nodes may be stopped."""
    require_server(target := or_default_server(target), background)
    async with open_target(target) as gateway:
        request = api.DrainShardRequest(shard=shard, background=background)
        await _show(gateway, [(await gateway.drain_shard(request)).shard], as_json)


async def _show(gateway: Api, changed: Iterable[api.ShardStatus] | None, as_json: bool) -> None:
    """For people, all the shards. As JSON, the one that changed, if one did."""
    shards = (await gateway.status(api.StatusRequest())).shards
    if not as_json:
        print_shards(shards)
        return
    for shard in changed or shards:
        print_json(fields(shard))
