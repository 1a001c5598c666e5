"""`msa bank create`, `msa bank ls` and `msa bank rm`."""

from typing import Annotated

import typer

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_server.cli.loading import bank_status
from msa_server.cli.options.flags import flag
from msa_server.cli.options.shared import Json, Target
from msa_server.cli.output.formats import plural, print_json
from msa_server.cli.output.tables import print_banks
from msa_server.cli.target import open_target
from msa_server.messages import fields

Name = Annotated[str, typer.Argument(help="The bank's name.")]


async def create(*, name: Name, as_json: Json = False, target: Target) -> None:
    """Create an empty bank with the given settings. `msa add` does this too."""
    async with open_target(target) as gateway:
        response = await gateway.create_bank(api.CreateBankRequest(name=name, settings=target.local.bank.settings()))
    _show([response.bank], as_json)


async def ls(*, as_json: Json = False, target: Target) -> None:
    """List the banks."""
    async with open_target(target) as gateway:
        _show(list((await gateway.list_banks(api.ListBanksRequest())).banks), as_json)


async def rm(
    *,
    name: Name,
    force: Annotated[bool, flag("Delete it even though it holds documents.", "--force")] = False,
    as_json: Json = False,
    target: Target,
) -> None:
    """Delete a bank, with its documents and its shards."""
    async with open_target(target) as gateway:
        documents = (await bank_status(gateway, name)).documents
        if documents and not force:
            raise InvalidArgument(
                f"the bank {quoted(name)} holds {plural(documents, 'document')}; --force deletes them"
            )
        await gateway.delete_bank(api.DeleteBankRequest(name=name))
    if as_json:
        print_json({"name": name, "documents": documents})
    else:
        print(f"The bank {quoted(name)} is deleted, with {plural(documents, 'document')}")


def _show(banks: list[api.BankStatus], as_json: bool) -> None:
    if not as_json:
        print_banks(banks)
        return
    for bank in banks:
        print_json(fields(bank))
