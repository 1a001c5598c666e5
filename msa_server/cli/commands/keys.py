"""`msa key …` and `msa usage`."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from msa_core.errors import InvalidArgument, NotFound, quoted
from msa_core.proto import api
from msa_server.cli.options.amounts import seconds_in
from msa_server.cli.options.flags import flag
from msa_server.cli.options.keys import KeyOptions
from msa_server.cli.options.security import Credentials
from msa_server.cli.options.shared import Catalog, Json, Target
from msa_server.cli.output.formats import print_json
from msa_server.cli.output.tables import print_keys, print_usage
from msa_server.cli.target import open_target, or_default_server
from msa_server.launcher.layout import catalog_file
from msa_server.messages import fields
from msa_server.services import DEFAULT_ADDRESS, Api
from msa_server.terminal import say

if TYPE_CHECKING:
    from msa_server.gateway.api.keys import KeyCalls

Name = Annotated[str, typer.Argument(help="The key's name.")]


@dataclass(frozen=True)
class Keeper:
    """A server, or else a catalog, which needs no key and no model."""

    credentials: Credentials
    server: Annotated[str | None, flag("A running gateway. Default: this machine's.", metavar="HOST:PORT")] = None
    data: Annotated[Path | None, flag("Work on the catalog in this data folder instead.")] = None
    catalog: Catalog = None

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator["Api | KeyCalls"]:
        location = self.catalog or (self.data and catalog_file(self.data.expanduser()))
        if self.server or not location:
            async with self.credentials.connect(self.server or DEFAULT_ADDRESS) as gateway:
                yield gateway
            return
        from msa_server.gateway.access.keyring import Keyring
        from msa_server.gateway.access.ledger import Ledger
        from msa_server.gateway.api.keys import KeyCalls
        from msa_server.gateway.catalog.database import Database

        with contextlib.closing(Database(location)) as catalog:
            keyring = Keyring(catalog)
            yield KeyCalls(catalog, keyring, Ledger(catalog, keyring.every))


async def create(*, name: Name, options: KeyOptions, as_json: Json = False, keeper: Keeper) -> None:
    """Make a key, and print its secret, which can't be shown again. Once there is a key, every call needs one."""
    if not options.grant:
        raise InvalidArgument("a key needs a --grant, such as admin or read:notes")
    key = options.apply_to(api.Key(name=name, quota_period=api.PERIOD_DAY))
    async with keeper.open() as calls:
        secret = (await calls.create_key(api.CreateKeyRequest(key=key))).secret
    _show_secret(fields(key), secret, as_json)


async def ls(*, as_json: Json = False, keeper: Keeper) -> None:
    """List the keys, with their limits and what they have used, and without their secrets."""
    async with keeper.open() as calls:
        keys = (await calls.list_keys(api.ListKeysRequest())).keys
    if not as_json:
        print_keys(keys)
    for key in keys if as_json else ():
        print_json(fields(key))


async def update(*, name: Name, options: KeyOptions, as_json: Json = False, keeper: Keeper) -> None:
    """Change a key's grants, limits or expiry. What you don't give stays as it is."""
    async with keeper.open() as calls:
        found = [key for key in (await calls.list_keys(api.ListKeysRequest())).keys if key.name == name]
        if not found:
            raise NotFound(f"there is no key {quoted(name)}")
        key = options.apply_to(found[0])
        await calls.update_key(api.UpdateKeyRequest(key=key))
    if as_json:
        print_json(fields(key))
    else:
        print_keys([key])


async def rotate(
    *,
    name: Name,
    overlap: Annotated[
        str, flag("How long the old secret goes on working, such as 0, 1h or 7d.", metavar="SPAN")
    ] = "1d",
    as_json: Json = False,
    keeper: Keeper,
) -> None:
    """Give a key a new secret, and print that. It keeps its name, its limits and its usage."""
    request = api.RotateKeyRequest(name=name, overlap_seconds=seconds_in(overlap, "--overlap"))
    async with keeper.open() as calls:
        secret = (await calls.rotate_key(request)).secret
    _show_secret({"name": name}, secret, as_json)


async def rm(*, name: Name, as_json: Json = False, keeper: Keeper) -> None:
    """Delete a key. Every gateway refuses it within a second."""
    async with keeper.open() as calls:
        await calls.delete_key(api.DeleteKeyRequest(name=name))
    print("{}" if as_json else f"The key {quoted(name)} is deleted")


async def usage(
    *,
    key: Annotated[str, flag("Only that key's.", metavar="NAME")] = "",
    since: Annotated[str, flag("The first day, in UTC.", metavar="YYYY-MM-DD")] = "",
    until: Annotated[str, flag("The last day.", metavar="YYYY-MM-DD")] = "",
    as_json: Json = False,
    target: Target,
) -> None:
    """Show requests and tokens by key, bank and day, over all gateways. --bank narrows it to one bank."""
    target = or_default_server(target)
    local = target.local
    keeper = Keeper(target.credentials, target.server, local.data, local.catalog)
    request = api.ListUsageRequest(key=key, bank=local.bank.given_bank, since=since, until=until)
    async with keeper.open() if keeper.server or keeper.data or keeper.catalog else open_target(target) as calls:
        rows = [row async for page in calls.list_usage(request) for row in page.usage]
    if not as_json:
        print_usage(rows)
    for row in rows if as_json else ():
        print_json(fields(row))


def _show_secret(described: dict[str, object], secret: str, as_json: bool) -> None:
    if as_json:
        print_json(described | {"secret": secret})
    else:
        say("Keep this secret: it can't be shown again. Clients take it as --api-key or MSA_API_KEY.")
        print(secret)
