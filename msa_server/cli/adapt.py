"""`msa adapt`."""

from pathlib import Path
from typing import Annotated

import typer

from msa_core.errors import InvalidArgument, quoted
from msa_server.cli import loading
from msa_server.cli.options import Json, Target
from msa_server.cli.output import plural, print_json
from msa_server.cli.target import open_target
from msa_server.messages import fields


async def adapt(
    *,
    paths: Annotated[list[Path] | None, typer.Argument(help="Documents to add first, as for `msa add`.")] = None,
    as_json: Json = False,
    target: Target,
) -> None:
    """Fit a router for an ordinary checkpoint on a bank's first documents, and encode them with it.

    Every command that loads documents does this when needed; this one does only that. `msa reindex` fits anew.
    """
    corpora = loading.open_corpora(paths or [])
    async with open_target(target) as gateway:
        outcome = await loading.put(gateway, corpora, target.local.bank)
        bank = await loading.bank_status(gateway, target.bank)
    loading.require_complete(corpora, outcome)
    settings, name = bank.settings, quoted(bank.name)
    native = not settings.router_heads
    if not native and not bank.router:
        raise InvalidArgument(f"the bank {name} has no documents to fit a router on; name a folder or a file")
    if as_json:
        print_json(fields(bank))
        return
    layers = ", ".join(map(str, settings.router_layers))
    shape = f"{plural(settings.router_heads, 'head')} of {settings.router_head_dim}"
    router = "its native checkpoint's own router" if native else f"the router {bank.router[:12]}, {shape},"
    print(f"The bank {name} has {router} at layers {layers}, and {plural(bank.passages, 'passage')}")
