"""Finds the banks that a start with another model or other settings must encode again."""

from msa_core.proto import api
from msa_server.services import Api


async def outdated(gateway: Api, name: str, settings: api.BankSettings) -> list[api.ReindexBankRequest]:
    """Those of another model, and the bank `name` if it differs from a setting that is given."""
    wanted = api.BankSettings()
    wanted.CopyFrom(settings)
    wanted.router_layers[:] = sorted(set(settings.router_layers))

    def differs(bank: api.BankStatus) -> bool:
        return any(value != getattr(bank.settings, field.name) for field, value in wanted.ListFields())

    banks = (await gateway.list_banks(api.ListBanksRequest())).banks
    stale = [bank for bank in banks if bank.needs_reindex or (bank.name == name and differs(bank))]
    return [api.ReindexBankRequest(name=bank.name, settings=settings) for bank in stale]
