"""Reads documents and passages."""

import time
from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Table, func, or_, select

from msa_core.errors import NotFound, quoted
from msa_core.proto import api
from msa_server import limits
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.filters import Filter, holds
from msa_server.gateway.catalog.schema import IS_LIVE, banks, documents, passages
from msa_server.gateway.text.outline import Place
from msa_server.gateway.text.templates import Passage
from msa_server.messages import timestamp


def numbered(db: Connection, bank: Bank, numbers: Collection[int], *also: ColumnElement[bool]) -> dict[int, Passage]:
    rows = db.execute(select(passages).where(passages.c.bank == bank.uuid, passages.c.number.in_(numbers), *also))
    return {row.number: passage_of(row) for row in rows}


def visible_passages(db: Connection, bank: Bank, numbers: Collection[int]) -> dict[int, Passage]:
    """Those of `numbers` that exist at the version that `bank` was read at."""
    return numbered(db, bank, numbers, *visible_in(bank))


def passages_of(db: Connection, bank: Bank, ids: Collection[str], most: int | None = None) -> list[Passage]:
    """The documents' visible passages, in order."""
    query = select(passages).where(passages.c.bank == bank.uuid, passages.c.document.in_(ids), *visible_in(bank))
    by_number = passages.c.number + 0  # By the bare column, SQLite would walk the whole bank to spare a sort.
    return list(map(passage_of, db.execute(query.order_by(by_number).limit(most))))


def visible_in(bank: Bank) -> list[ColumnElement[bool]]:
    version, of = bank.visible_version, passages.c
    is_there = [of.added <= version, or_(of.removed.is_(None), of.removed > version)]
    return [*is_there, of.failure.is_(None), unexpired(passages)]


def unexpired(table: Table) -> ColumnElement[bool]:
    """It hides a document from its expiry until its deletion, which comes a moment later."""
    return func.coalesce(table.c.expires, limits.LATEST_SECONDS) > time.time()


def held_ids(db: Connection, bank: Bank, ids: Collection[str]) -> set[str]:
    own = (documents.c.bank == bank.uuid, documents.c.id.in_(ids), unexpired(documents))
    return set(db.scalars(select(documents.c.id).where(*own)))


def on_shards(db: Connection, bank: Bank, numbers: Collection[int], shards: Collection[int]) -> set[int]:
    of = passages.c
    homes = db.execute(select(of.number, of.shard).where(of.bank == bank.uuid, of.number.in_(numbers)))
    return {number for number, shard in homes if shard in shards}


def document(db: Connection, bank: Bank, id: str, within: Filter | None = None) -> tuple[api.Document, list[int]]:
    """A document and its passages' numbers. One that isn't `within` that filter counts as unknown."""
    own = (documents.c.bank == bank.uuid, documents.c.id == id, unexpired(documents))
    row = db.execute(select(documents).where(*own)).first()
    if row is None or (within and not holds(within, row.metadata)):
        raise NotFound(f"the bank {quoted(bank.name)} has no document {quoted(id)}")
    numbers = db.scalars(
        select(passages.c.number).where(passages.c.bank == bank.uuid, passages.c.document == id, IS_LIVE)
    )
    return document_of(row), sorted(numbers)


def corpus_sources(db: Connection, bank: Bank) -> set[str]:
    """The paths that the bank has followed as a --corpus, and still has documents of."""
    followed = select(documents.c.source).where(documents.c.bank == bank.uuid, documents.c.preloaded)
    return set(db.scalars(followed.distinct()))


def ids_with_two_dots(db: Connection) -> list[tuple[str, str]]:
    """In all banks, each after its bank's name."""
    query = select(banks.c.name, documents.c.id).join(banks, banks.c.uuid == documents.c.bank)
    return [(name, id) for name, id in db.execute(query.where(documents.c.id.like("%..%")))]


def failed_passages(db: Connection, bank: Bank | None = None) -> dict[str, int]:
    """By bank's UUID, in that one or in all."""
    of = passages.c
    failed = select(of.bank, func.count()).where(of.failure.is_not(None), IS_LIVE).group_by(of.bank)
    return {uuid: count for uuid, count in db.execute(failed.where(of.bank == bank.uuid) if bank else failed)}  # noqa: C416


def passage_of(row: Row[Any]) -> Passage:
    place = Place(**row.place)
    return Passage(row.number, row.document, row.title, row.text, row.start, row.page, row.metadata, place, row.time)


def document_of(row: Row[Any]) -> api.Document:
    content = {"title": row.title, "text": row.text, "page_starts": row.page_starts, "metadata": row.metadata or None}
    content |= {"time": timestamp(row.time), "expires": timestamp(row.expires)}
    return api.Document(id=row.id, source=row.source, **content, **row.layout)


def document_with_origin(row: Row[Any]) -> api.Document:
    """For a copy in another bank, or in a snapshot."""
    document = document_of(row)
    if row.file:
        document.origin.CopyFrom(api.Origin(file=row.file, metadata_keys=row.file_keys))
    return document
