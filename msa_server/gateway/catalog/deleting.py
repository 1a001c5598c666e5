"""Chooses the documents to delete: by their ids, by a filter, or because they have expired."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from sqlalchemy import Connection, select

from msa_core.errors import NotFound, quoted
from msa_server.gateway.catalog import banks, labels, schema
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.filters import Filter, holds
from msa_server.gateway.catalog.schema import IS_LIVE, documents, passages
from msa_server.gateway.catalog.writing import Writer

Item = TypeVar("Item")

_RUN = 1000


class Deletion(NamedTuple):
    # The one that took the write, which is another once the given one has been reindexed.
    bank: Bank
    version: int
    documents: int


def by_ids(db: Connection, bank: Bank, ids: Sequence[str], within: Filter | None = None) -> Deletion:
    """A document that isn't `within` that filter counts as unknown."""
    bank, of = banks.current(db, bank), documents.c
    for run in _runs(ids):
        rows = db.execute(select(of.id, of.metadata).where(of.bank == bank.uuid, of.id.in_(run)))
        known = {id for id, metadata in rows if not within or holds(within, metadata)}
        if absent := [id for id in run if id not in known]:
            raise NotFound(f"the bank {quoted(bank.name)} has no document {quoted(absent[0])}; nothing was deleted")
    return _delete(db, bank, ids)


def by_filter(db: Connection, bank: Bank, filter: Filter) -> Deletion:
    bank, of = banks.current(db, bank), passages.c
    numbers = labels.numbers_in(labels.allowed(db, bank, filter).bits) if bank.next_number else []
    live = select(of.document).where(of.bank == bank.uuid, IS_LIVE)
    ids = {id for run in _runs(numbers) for id in db.scalars(live.where(of.number.in_(run)))}
    return _delete(db, bank, sorted(ids))


def banks_with_expired(db: Connection) -> list[Bank]:
    """A bank that is being built from another follows that one's deletions."""
    due = select(documents.c.bank).where(documents.c.expires <= time.time())
    serving = select(schema.banks.c.uuid).where(schema.banks.c.uuid.in_(due), schema.banks.c.stage == Stage.SERVING)
    return [bank for uuid in db.scalars(serving).all() if (bank := banks.by_uuid(db, uuid))]


def some_expired(db: Connection, bank: Bank) -> Deletion:
    bank, of = banks.current(db, bank), documents.c
    # With the bare column, a planner would walk the whole bank.
    due = select(of.id).where(of.expires <= time.time(), of.bank.concat("") == bank.uuid)
    return _delete(db, bank, db.scalars(due.limit(_RUN)).all())


def _delete(db: Connection, bank: Bank, ids: Sequence[str]) -> Deletion:
    if not ids:
        return Deletion(bank, bank.version, 0)
    writer = Writer(db, bank, lambda *_: [])
    writer.remove_many(ids)
    return Deletion(bank, writer.finish(), len(ids))


def _runs(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[start : start + _RUN] for start in range(0, len(items), _RUN))
