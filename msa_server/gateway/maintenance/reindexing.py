"""Begins a bank's rebuild, which the keeper carries on, and waits for the new bank to take the old one's place."""

from msa_core.errors import MsaError, NotFound, Unavailable, quoted
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.catalog import banks, rebuilding
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.maintenance.keeper import Keeper


class Reindexer:
    def __init__(self, catalog: Database, directory: BankDirectory, keeper: Keeper) -> None:
        self._catalog = catalog
        self._directory = directory
        self._keeper = keeper

    async def rebuild(self, old: Bank, settings: BankSettings, background: bool = False) -> None:
        new = await self._catalog.write(old.name, rebuilding.begin, old, *await self._directory.pinned(settings))
        self._keeper.rounds.wake()
        if not background:
            await self._await_switch(old, new)

    async def _await_switch(self, old: Bank, new: Bank) -> None:
        catalog = self._catalog

        async def switched() -> bool:
            latest = await catalog.read(banks.by_uuid, new.uuid)
            if latest is None:
                raise NotFound(f"the reindexing of {quoted(old.name)} was cancelled, or the bank deleted")
            return latest.stage in (Stage.SERVING, Stage.RETIRED)

        try:
            await self._keeper.until(switched, "can't reindex", old.lineage)
        except MsaError as error:
            # Only missing nodes can be waited out. Otherwise the old bank stays as it is.
            if not isinstance(error, Unavailable | NotFound):
                await catalog.write(old.name, rebuilding.abandon, old)
            raise
        await self._keeper.see_off(old)
