"""The public calls on banks as wholes."""

import re

from msa_core.errors import InvalidArgument, MsaError, NotFound, Unavailable, quoted
from msa_core.proto import api
from msa_server import limits
from msa_server.gateway.bank_settings import BankSettings
from msa_server.gateway.catalog import banks, log, reading, rebuilding
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.context import Context
from msa_server.gateway.upkeep.indexer import Indexer
from msa_server.gateway.upkeep.keeper import Keeper
from msa_server.services import DEFAULT_BANK

_BANK_NAME = re.compile(limits.NAME_PATTERN)


def bank_name(name: str) -> str:
    if not _BANK_NAME.fullmatch(name or DEFAULT_BANK):
        raise InvalidArgument(f"{quoted(name)} can't name a bank: use up to 64 letters, digits, '.', '_' and '-'")
    return name or DEFAULT_BANK


class BankCalls:
    context: Context
    _indexer: Indexer
    _keeper: Keeper

    async def create_bank(self, request: api.CreateBankRequest) -> api.CreateBankResponse:
        return api.CreateBankResponse(bank=await self._status_of(await self._create(request.name, request.settings)))

    async def list_banks(self, request: api.ListBanksRequest) -> api.ListBanksResponse:
        every = await self.context.catalog.read(banks.every)
        return api.ListBanksResponse(banks=[await self._status_of(b) for b in every if b.stage == Stage.SERVING])

    async def delete_bank(self, request: api.DeleteBankRequest) -> api.DeleteBankResponse:
        if not request.name:
            raise InvalidArgument("name the bank to delete")
        await self.context.catalog.write(banks.delete, request.name)
        self._indexer.rounds.notify()
        await self._keeper.erase_deleted()
        return api.DeleteBankResponse()

    async def compact_bank(self, request: api.CompactBankRequest) -> api.CompactBankResponse:
        bank = await self.context.catalog.read(banks.get, request.name or DEFAULT_BANK)
        replies = await self._keeper.purge(bank)
        return api.CompactBankResponse(segments=sum(r.segments for r in replies), bytes=sum(r.bytes for r in replies))

    async def reindex_bank(self, request: api.ReindexBankRequest) -> api.ReindexBankResponse:
        context, catalog = self.context, self.context.catalog
        old = await catalog.read(banks.get, request.name or DEFAULT_BANK)
        if request.cancel:
            if not await catalog.write(rebuilding.abandon, old):
                raise NotFound(f"the bank {quoted(old.name)} isn't being reindexed")
            await self._keeper.erase_deleted()
        else:
            await context.fingerprint()  # Which `serves` needs whole.
            defaults = BankSettings.defaults(context.checkpoint)
            alike = context.serves(old) and old.settings.adapted == defaults.adapted
            settings = old.settings if alike else defaults
            await self._rebuild(old, settings.overridden_by(request.settings, context.checkpoint), request.background)
        return api.ReindexBankResponse(bank=await self._status_of(await catalog.read(banks.current, old)))

    async def _rebuild(self, old: Bank, settings: BankSettings, background: bool = False, router: bytes = b"") -> None:
        new = await self.context.catalog.write(
            rebuilding.begin, old, await self.context.fingerprint(), settings, router
        )
        self._keeper.rounds.wake()
        if not background:
            await self._await_switch(old, new)

    async def _await_switch(self, old: Bank, new: Bank) -> None:
        catalog = self.context.catalog

        async def switched() -> bool:
            stages = {bank.uuid: bank.stage for bank in await catalog.read(banks.every)}
            if new.uuid not in stages:
                raise NotFound(f"the reindexing of {quoted(old.name)} was cancelled, or the bank deleted")
            return stages[new.uuid] in (Stage.SERVING, Stage.RETIRED)

        try:
            await self._keeper.until(switched, "can't reindex", old.lineage)
        except MsaError as error:
            # Only missing nodes can be waited out. Otherwise the old bank stays as it is.
            if not isinstance(error, Unavailable | NotFound):
                await catalog.write(rebuilding.abandon, old)
            raise
        await self._keeper.see_off(old)

    async def _create(self, name: str, chosen: api.BankSettings) -> Bank:
        checkpoint = self.context.checkpoint
        return await self.context.catalog.write(
            banks.ensure,
            bank_name(name),
            await self.context.fingerprint(),
            BankSettings.defaults(checkpoint),
            lambda settings: settings.overridden_by(chosen, checkpoint),
        )

    async def _status_of(self, bank: Bank) -> api.BankStatus:
        catalog, state = self.context.catalog, self._indexer.states[bank.uuid]
        troubles = [state.trouble, self._keeper.troubles[bank.uuid], state.repair_trouble]
        progress = state.progress if state.progress and state.progress.total_tokens else None
        if successor := await catalog.read(rebuilding.successor, bank):
            building = self._indexer.states[successor.uuid]
            troubles += [building.trouble, self._keeper.troubles[successor.uuid]]
            work = building.progress if building.progress and building.progress.stage == "encoding" else api.Progress()
            progress = api.Progress(stage="reindexing", done_tokens=work.done_tokens, total_tokens=work.total_tokens)
        return api.BankStatus(
            name=bank.name,
            uuid=bank.uuid,
            settings=bank.settings.to_proto(),
            documents=bank.documents,
            passages=bank.passages,
            pending_passages=await catalog.read(log.pending, bank),
            failed_passages=await catalog.read(reading.failed_passages, bank),
            version=bank.version,
            visible_version=bank.visible_version,
            router=bank.router,
            progress=progress,
            problem=next(filter(None, map(str, troubles)), ""),
            model=bank.fingerprint.model,
            needs_reindex=not self.context.serves(bank),
            lagging_replicas=state.lagging,
            router_outgrown=await self.context.routers.outgrown(bank),
        )
