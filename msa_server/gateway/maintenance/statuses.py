"""A bank's state as the API reports it, with how its background work stands."""

from typing import NamedTuple

from sqlalchemy import Connection

from msa_core.proto import api
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.catalog import banks, log, model_change, reading, rebuilding
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.indexing.indexer import Indexer
from msa_server.gateway.maintenance.keeper import Keeper


class _Backlog(NamedTuple):
    pending: int
    failed: int
    # The UUID of the bank that it is being reindexed into.
    successor: str | None
    # It has passed to the model that a change under way is to.
    has_next_model: bool


def _with_backlogs(db: Connection, only: Bank | None) -> list[tuple[Bank, _Backlog]]:
    """Of that bank, or of all that serve."""
    chosen = [only] if only else [bank for bank in banks.every(db) if bank.stage == Stage.SERVING]
    failed = reading.failed_passages(db, only)
    change = model_change.read(db)
    change = change if change and change.is_under_way else None
    successors = {} if change else rebuilding.successors(db)  # `msa model ls` tells of twins.

    def backlog_of(bank: Bank) -> _Backlog:
        has_next_model = bool(change and change.new.matches(bank.fingerprint))
        return _Backlog(log.pending(db, bank), failed.get(bank.uuid, 0), successors.get(bank.uuid), has_next_model)

    return [(bank, backlog_of(bank)) for bank in chosen]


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
            needs_reindex=not (self._directory.serves(bank) or backlog.has_next_model),
            lagging_replicas=state.lagging,
        )
