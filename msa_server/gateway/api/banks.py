"""The public calls on banks as wholes."""

from msa_core.errors import InvalidArgument, NotFound, quoted
from msa_core.proto import api
from msa_server.gateway.catalog import banks, model_change, rebuilding
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.changing.models import ServedModels
from msa_server.services import DEFAULT_BANK


class BankCalls:
    def __init__(self, catalog: Database, models: ServedModels) -> None:
        self._catalog = catalog
        self._models = models

    async def create_bank(self, request: api.CreateBankRequest) -> api.CreateBankResponse:
        name = request.name or DEFAULT_BANK
        bank = await self._models.writing(name, lambda serving: serving.directory.create(name, request.settings))
        return api.CreateBankResponse(bank=await self._models.current.statuses.of(bank))

    async def list_banks(self, request: api.ListBanksRequest) -> api.ListBanksResponse:
        return api.ListBanksResponse(banks=await self._models.current.statuses.of_all())

    async def delete_bank(self, request: api.DeleteBankRequest) -> api.DeleteBankResponse:
        if not request.name:
            raise InvalidArgument("name the bank to delete")
        uuids = await self._catalog.write(request.name, banks.delete, request.name)
        for serving in self._models.all:
            serving.indexer.rounds.notify()
            await serving.eraser.erase(uuids)
        return api.DeleteBankResponse()

    async def compact_bank(self, request: api.CompactBankRequest) -> api.CompactBankResponse:
        with self._models.held() as current:
            bank = await self._catalog.read(banks.get, request.name or DEFAULT_BANK)
            replies = await (self._models.holder_of(bank) or current).keeper.purge(bank)
            if new := self._models.next:
                await new.keeper.purge_successor(bank)
        return api.CompactBankResponse(segments=sum(r.segments for r in replies), bytes=sum(r.bytes for r in replies))

    async def reindex_bank(self, request: api.ReindexBankRequest) -> api.ReindexBankResponse:
        catalog = self._catalog
        await catalog.read(model_change.require_none, "no bank can be reindexed")
        await self._models.refresh()
        with self._models.held() as serving:
            old = await catalog.read(banks.get, request.name or DEFAULT_BANK)
            if request.cancel:
                if not (abandoned := await catalog.write(old.name, rebuilding.abandon, old)):
                    raise NotFound(f"the bank {quoted(old.name)} isn't being reindexed")
                await serving.eraser.erase([abandoned.uuid])
            else:
                defaults = serving.directory.defaults
                alike = serving.directory.has_model_of(old) and old.settings.adapted == defaults.adapted
                settings = (old.settings if alike else defaults).overridden_by(
                    request.settings, serving.model.checkpoint
                )
                await serving.reindexer.rebuild(old, settings, request.background)
            return api.ReindexBankResponse(bank=await serving.statuses.of(await catalog.read(banks.current, old)))
