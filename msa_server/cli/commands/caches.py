"""`msa cache stats`, `msa cache reset` and `msa cache evict`. Caches live in a server, so these need one."""

from typing import Annotated

import typer

from msa_core.errors import quoted
from msa_core.proto import api
from msa_server.cli.options.flags import flag
from msa_server.cli.options.security import Credentials
from msa_server.cli.options.shared import Json
from msa_server.cli.output.formats import print_json
from msa_server.cli.output.tables import print_stats
from msa_server.messages import fields
from msa_server.services import DEFAULT_ADDRESS

Server = Annotated[str, flag("A running gateway.", metavar="HOST:PORT")]


async def stats(*, server: Server = DEFAULT_ADDRESS, as_json: Json = False, credentials: Credentials) -> None:
    """Show what the caches and the schedulers have done, summed over each role's nodes."""
    async with credentials.connect(server) as gateway:
        response = await gateway.get_cache_stats(api.GetCacheStatsRequest())
    if as_json:
        print_json(fields(response))
    else:
        print_stats(response)


async def reset(*, server: Server = DEFAULT_ADDRESS, as_json: Json = False, credentials: Credentials) -> None:
    """Empty every cache, and end all sessions."""
    async with credentials.connect(server) as gateway:
        await gateway.reset_cache(api.ResetCacheRequest())
    print("{}" if as_json else "The caches are empty")


async def evict(
    *,
    session: Annotated[str, typer.Argument(help="The session's id.")],
    server: Server = DEFAULT_ADDRESS,
    as_json: Json = False,
    credentials: Credentials,
) -> None:
    """Drop what a session keeps."""
    async with credentials.connect(server) as gateway:
        response = await gateway.evict_session(api.EvictSessionRequest(id=session))
    if as_json:
        print_json(fields(response))
    else:
        print(f"The session {quoted(session)} {'is evicted' if response.found else 'had nothing cached'}")
