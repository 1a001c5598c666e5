"""A bank's state as the API reports it, with how its background work stands."""

from typing import NamedTuple

from sqlalchemy import Connection

from msa_core.proto import api
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.catalog import banks, log, reading, rebuilding
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.indexing.indexer import Indexer
from msa_server.gateway.maintenance.keeper import Keeper


class _Backlog(NamedTuple):
    pending: int
    failed: int
    # The UUID of the bank that it is being reindexed into.
    successor: str | None


def _with_backlogs(db: Connection, only: Bank | None) -> list[tuple[Bank, _Backlog]]:
    """Of that bank, or of all that serve."""
    chosen = [only] if only else [bank for bank in banks.every(db) if bank.stage == Stage.SERVING]
    failed = reading.failed_passages(db, only)
    successors = rebuilding.successors(db)
    return [
        (bank, _Backlog(log.pending(db, bank), failed.get(bank.uuid, 0), successors.get(bank.uuid))) for bank in chosen
    ]


class BankStatuses:
    def __init__(self, catalog: Database, directory: BankDirectory, indexer: Indexer, keeper: Keeper) -> None:
        self._catalog = catalog
        self._directory = directory
        self._indexer = indexer
        self._keeper = keeper

    async def of_all(self) -> list[api.BankStatus]:
        return [self._status(*each) for each in await self._catalog.read(_with_backlogs, None)]

    async def of(self, bank: Bank) -> api.BankStatus:
        [found] = await self._catalog.read(_with_backlogs, bank)
        return self._status(*found)

    def _status(self, bank: Bank, backlog: _Backlog) -> api.BankStatus:
        state = self._indexer.states[bank.uuid]
        troubles = [state.trouble, self._keeper.troubles[bank.uuid], state.repair_trouble]
        progress = state.progress if state.progress and state.progress.total_tokens else None
        if successor := backlog.successor:
            building = self._indexer.states[successor]
            troubles += [building.trouble, self._keeper.troubles[successor]]
            work = building.progress or api.Progress()
            progress = api.Progress(stage="reindexing", done_tokens=work.done_tokens, total_tokens=work.total_tokens)
        return api.BankStatus(
            name=bank.name,
            uuid=bank.uuid,
            settings=bank.settings.to_proto(),
            documents=bank.documents,
            passages=bank.passages,
            pending_passages=backlog.pending,
            failed_passages=backlog.failed,
            version=bank.version,
            visible_version=bank.visible_version,
            router=bank.fingerprint.encoders.get(bank.settings.encoder),
            progress=progress,
            problem=next(filter(None, map(str, troubles)), ""),
            model=bank.fingerprint.model,
            needs_reindex=not self._directory.serves(bank),
            lagging_replicas=state.lagging,
        )
