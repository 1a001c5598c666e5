"""`msa key create`, `msa key ls` and `msa key rm`."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_server.cli.options.flags import flag
from msa_server.cli.options.security import Credentials
from msa_server.cli.options.shared import Catalog, Json
from msa_server.cli.output.formats import print_json
from msa_server.cli.output.tables import print_keys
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
        from msa_server.gateway.api.keys import KeyCalls
        from msa_server.gateway.catalog.database import Database

        with contextlib.closing(Database(location)) as catalog:
            yield KeyCalls(catalog, Keyring(catalog))


async def create(
    *,
    name: Name,
    grant: Annotated[
        list[str],
        flag("read, write or admin on every bank, or on one as in read:notes. May be repeated.", metavar="SCOPE"),
    ],
    rate: Annotated[float, flag("Requests a second at each gateway; 0 is no limit.", min=0)] = 0.0,
    as_json: Json = False,
    keeper: Keeper,
) -> None:
    """Make a key, and print its secret, which can't be shown again. Once there is a key, every call needs one."""
    key = api.Key(name=name, grants=map(_grant, grant), rate=rate)
    async with keeper.open() as calls:
        secret = (await calls.create_key(api.CreateKeyRequest(key=key))).secret
    if as_json:
        print_json(fields(key) | {"secret": secret})
    else:
        say("Keep this secret: it can't be shown again. Clients take it as --api-key or MSA_API_KEY.")
        print(secret)


async def ls(*, as_json: Json = False, keeper: Keeper) -> None:
    """List the keys, without their secrets."""
    async with keeper.open() as calls:
        keys = (await calls.list_keys(api.ListKeysRequest())).keys
    if not as_json:
        print_keys(keys)
    for key in keys if as_json else ():
        print_json(fields(key))


async def rm(*, name: Name, as_json: Json = False, keeper: Keeper) -> None:
    """Delete a key. Every gateway refuses it within a second."""
    async with keeper.open() as calls:
        await calls.delete_key(api.DeleteKeyRequest(name=name))
    print("{}" if as_json else f"The key {quoted(name)} is deleted")


def _grant(text: str) -> api.Grant:
    scope, named, bank = text.partition(":")
    if scope not in ("read", "write", "admin"):
        raise InvalidArgument(f"--grant takes read, write or admin, or one of them and :BANK, not {quoted(text)}")
    return api.Grant(scope=f"SCOPE_{scope.upper()}", bank=bank if named else "*")
