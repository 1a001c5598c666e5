"""The public calls on banks as wholes."""

import re

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_server.gateway.bank_settings import BankSettings
from msa_server.gateway.catalog import banks, log, reading
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.context import Context
from msa_server.gateway.indexer import Indexer
from msa_server.services import DEFAULT_BANK

_BANK_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


class BankCalls:
    context: Context
    _indexer: Indexer

    async def create_bank(self, request: api.CreateBankRequest) -> api.CreateBankResponse:
        return api.CreateBankResponse(bank=await self._status_of(await self._create(request.name, request.settings)))

    async def list_banks(self, request: api.ListBanksRequest) -> api.ListBanksResponse:
        every = await self.context.catalog.read(banks.every)
        return api.ListBanksResponse(banks=[await self._status_of(bank) for bank in every])

    async def delete_bank(self, request: api.DeleteBankRequest) -> api.DeleteBankResponse:
        if not request.name:
            raise InvalidArgument("name the bank to delete")
        await self._indexer.forget(await self.context.catalog.write(banks.delete, request.name))
        return api.DeleteBankResponse()

    async def _create(self, name: str, chosen: api.BankSettings) -> Bank:
        name, checkpoint, cluster = name or DEFAULT_BANK, self.context.checkpoint, self.context.cluster
        if not _BANK_NAME.fullmatch(name):
            raise InvalidArgument(f"{quoted(name)} can't name a bank: use up to 64 letters, digits, '.', '_' and '-'")
        if not cluster.fingerprint.dtype:
            await cluster.require("prefill")  # A bank records the precision that encodes it.
        return await self.context.catalog.write(
            banks.ensure,
            name,
            cluster.fingerprint,
            BankSettings.defaults(checkpoint),
            lambda settings: settings.overridden_by(chosen, checkpoint),
        )

    async def _status_of(self, bank: Bank) -> api.BankStatus:
        catalog, state = self.context.catalog, self._indexer.states[bank.uuid]
        return api.BankStatus(
            name=bank.name,
            uuid=bank.uuid,
            settings=bank.settings.to_proto(),
            pending_passages=(await catalog.read(log.backlog, bank, bank.visible_version)).passages,
            version=bank.version,
            visible_version=bank.visible_version,
            router=bank.router,
            progress=state.progress,
            problem=str(state.problem or ""),
            **(await catalog.read(reading.counts, bank))._asdict(),
        )
