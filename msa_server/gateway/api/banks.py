"""The public calls on banks as wholes."""

from msa_core.errors import InvalidArgument, NotFound, quoted
from msa_core.proto import api
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.catalog import banks, rebuilding
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.indexing.indexer import Indexer
from msa_server.gateway.maintenance.eraser import Eraser
from msa_server.gateway.maintenance.keeper import Keeper
from msa_server.gateway.maintenance.reindexing import Reindexer
from msa_server.gateway.maintenance.statuses import BankStatuses
from msa_server.gateway.text.model import ServedModel
from msa_server.services import DEFAULT_BANK


class BankCalls:
    def __init__(
        self,
        catalog: Database,
        directory: BankDirectory,
        model: ServedModel,
        statuses: BankStatuses,
        indexer: Indexer,
        keeper: Keeper,
        eraser: Eraser,
        reindexer: Reindexer,
    ) -> None:
        self._catalog = catalog
        self._directory = directory
        self._model = model
        self._statuses = statuses
        self._indexer = indexer
        self._keeper = keeper
        self._eraser = eraser
        self._reindexer = reindexer

    async def create_bank(self, request: api.CreateBankRequest) -> api.CreateBankResponse:
        return api.CreateBankResponse(
            bank=await self._statuses.of(await self._directory.create(request.name, request.settings))
        )

    async def list_banks(self, request: api.ListBanksRequest) -> api.ListBanksResponse:
        return api.ListBanksResponse(banks=await self._statuses.of_all())

    async def delete_bank(self, request: api.DeleteBankRequest) -> api.DeleteBankResponse:
        if not request.name:
            raise InvalidArgument("name the bank to delete")
        uuids = await self._catalog.write(request.name, banks.delete, request.name)
        self._indexer.rounds.notify()
        await self._eraser.erase(uuids)
        return api.DeleteBankResponse()

    async def compact_bank(self, request: api.CompactBankRequest) -> api.CompactBankResponse:
        bank = await self._catalog.read(banks.get, request.name or DEFAULT_BANK)
        replies = await self._keeper.purge(bank)
        return api.CompactBankResponse(segments=sum(r.segments for r in replies), bytes=sum(r.bytes for r in replies))

    async def reindex_bank(self, request: api.ReindexBankRequest) -> api.ReindexBankResponse:
        catalog = self._catalog
        old = await catalog.read(banks.get, request.name or DEFAULT_BANK)
        if request.cancel:
            if not (abandoned := await catalog.write(old.name, rebuilding.abandon, old)):
                raise NotFound(f"the bank {quoted(old.name)} isn't being reindexed")
            await self._eraser.erase([abandoned.uuid])
        else:
            defaults = self._directory.defaults
            alike = self._directory.has_model_of(old) and old.settings.adapted == defaults.adapted
            settings = old.settings if alike else defaults
            await self._reindexer.rebuild(
                old, settings.overridden_by(request.settings, self._model.checkpoint), request.background
            )
        return api.ReindexBankResponse(bank=await self._statuses.of(await catalog.read(banks.current, old)))
