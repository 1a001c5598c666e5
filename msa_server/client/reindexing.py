"""Reindexes banks with a progress bar: on request, or because a start has another model or other settings."""

from collections.abc import Callable

from msa_core.errors import quoted
from msa_core.proto import api
from msa_server.progress import watching
from msa_server.services import Api


async def reindex(gateway: Api, request: api.ReindexBankRequest) -> api.BankStatus:
    async with watching(gateway, request.name):
        return (await gateway.reindex_bank(request)).bank


async def reindex_outdated(gateway: Api, name: str, settings: api.BankSettings, tell: Callable[[str], None]) -> None:
    """The banks of another model, and the bank `name` if it differs from a setting that is given."""
    for bank in (await gateway.list_banks(api.ListBanksRequest())).banks:
        if bank.needs_reindex or (bank.name == name and _differs(bank.settings, settings)):
            tell(f"The bank {quoted(bank.name)} was encoded with another model or other settings, and is encoded again")
            await reindex(gateway, api.ReindexBankRequest(name=bank.name, settings=settings))


def _differs(stored: api.BankSettings, given: api.BankSettings) -> bool:
    return any(value != getattr(stored, field.name) for field, value in given.ListFields())
