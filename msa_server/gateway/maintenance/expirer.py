"""Deletes the documents and records whose time is up. They are then purged like any that were deleted."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence

from sqlalchemy import Connection

from msa_core.errors import NotFound
from msa_server.gateway.catalog import deleting, records
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.records import Kind, Record
from msa_server.gateway.indexing.rounds import Rounds


class Expirer:
    def __init__(
        self, catalog: Database, on_write: Callable[[], None], delete_bank: Callable[[str], Awaitable[object]]
    ) -> None:
        self.rounds = Rounds(self._round)
        self._catalog = catalog
        self._on_write = on_write
        self._delete_bank = delete_bank

    async def _round(self) -> bool:
        banks, expired = await self._catalog.read(_due)
        for bank in banks:
            with contextlib.suppress(NotFound):
                await self._catalog.write(bank.name, deleting.some_expired, bank)
                self._on_write()
        for record in expired:
            if record.kind == Kind.STORE:
                with contextlib.suppress(NotFound):
                    await self._delete_bank(record.holder)
            await self._catalog.write(records.SCOPE, records.delete, record.kind, record.holder, record.id)
        return bool(banks or expired)


def _due(db: Connection) -> tuple[Sequence[Bank], Sequence[Record]]:
    return deleting.banks_with_expired(db), records.expired(db)
