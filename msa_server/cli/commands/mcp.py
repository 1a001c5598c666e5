"""`msa mcp`."""

from functools import partial

from msa_core.errors import MsaError, describe
from msa_core.runtime.tasks import running
from msa_server.cli.options.asking import AskOptions
from msa_server.cli.options.shared import Target
from msa_server.cli.target import open_target
from msa_server.client.link import Link
from msa_server.terminal import say


async def mcp(*, options: AskOptions, target: Target) -> None:
    """Give an agent this bank as its memory: an MCP server on standard input and output."""
    from msa_server.agent_tools import AgentTools  # Slow to import.

    link = Link(partial(open_target, target))
    server = AgentTools(link, options.request("", target.bank)).server()
    # A client wants its greeting answered long before a model has loaded.
    try:
        async with running(_open(link)):
            await server.run_stdio_async()
    finally:
        await link.close()


async def _open(link: Link) -> None:
    try:
        await link.open()
    except (MsaError, OSError) as error:  # Each call tries again, and tells the agent why it can't.
        say(f"error: {describe(error)}")
