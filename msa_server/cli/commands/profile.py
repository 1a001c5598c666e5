"""`msa profile`."""

import asyncio
import contextlib
from pathlib import Path
from typing import Annotated

import typer

from msa_core.proto import api
from msa_server.cli.options.flags import flag
from msa_server.cli.options.security import Credentials
from msa_server.cli.output.binary import writing
from msa_server.cli.output.formats import size
from msa_server.services import DEFAULT_ADDRESS
from msa_server.terminal import say


async def profile(
    *,
    node: Annotated[
        str, typer.Argument(help="Its address as `msa status` gives it, or a role that only one node has.")
    ],
    seconds: Annotated[float, flag("How long to record, at most 60.")] = 5.0,
    output: Annotated[Path, flag("The file to write.")] = Path("profile.json.gz"),
    force: Annotated[bool, flag("Overwrite the file if it exists.", "--force")] = False,
    server: Annotated[str, flag("A running gateway.", metavar="HOST:PORT")] = DEFAULT_ADDRESS,
    credentials: Credentials,
) -> None:
    """Record a timeline of a running node with torch's profiler, for Perfetto or chrome://tracing."""
    request = api.ProfileNodeRequest(node=node, seconds=seconds)
    written = 0
    with writing(output.expanduser(), force) as file:
        async with credentials.connect(server) as gateway, contextlib.aclosing(gateway.profile_node(request)) as pieces:
            async for piece in pieces:
                written += await asyncio.to_thread(file.write, piece.data)
    say(f"The timeline is in {output}: {size(written)}")
