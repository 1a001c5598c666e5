"""Reads documents and passages."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, func, or_, select

from msa_core.errors import NotFound, quoted
from msa_core.proto import api
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.schema import documents, passages
from msa_server.gateway.text.templates import Passage

_PAGE_BYTES = 1 << 20
_PAGE_DOCUMENTS = 512


def numbered(db: Connection, bank: Bank, numbers: Collection[int], *also: ColumnElement[bool]) -> dict[int, Passage]:
    rows = db.execute(select(passages).where(passages.c.bank == bank.uuid, passages.c.number.in_(numbers), *also))
    return {row.number: passage_of(row) for row in rows}


def visible_passages(db: Connection, bank: Bank, numbers: Collection[int]) -> dict[int, Passage]:
    """Those of `numbers` that exist at the version that `bank` was read at."""
    return numbered(db, bank, numbers, *_visible(bank))


def passages_of(db: Connection, bank: Bank, ids: Collection[str]) -> list[Passage]:
    """The documents' visible passages, in order."""
    query = select(passages).where(passages.c.bank == bank.uuid, passages.c.document.in_(ids), *_visible(bank))
    return list(map(passage_of, db.execute(query.order_by(passages.c.number))))


def _visible(bank: Bank) -> list[ColumnElement[bool]]:
    version, of = bank.visible_version, passages.c
    return [of.added <= version, or_(of.removed.is_(None), of.removed > version), of.failure.is_(None)]


def on_shards(db: Connection, bank: Bank, numbers: Collection[int], shards: Collection[int]) -> set[int]:
    return set(numbered(db, bank, numbers, passages.c.shard.in_(shards)))


def document(db: Connection, bank: Bank, id: str) -> tuple[api.Document, list[int]]:
    """A document and its passages' numbers."""
    row = db.execute(select(documents).where(documents.c.bank == bank.uuid, documents.c.id == id)).first()
    if row is None:
        raise NotFound(f"the bank {quoted(bank.name)} has no document {quoted(id)}")
    numbers = db.scalars(
        select(passages.c.number).where(
            passages.c.bank == bank.uuid, passages.c.document == id, passages.c.removed.is_(None)
        )
    )
    return document_of(row), sorted(numbers)


def page(db: Connection, bank: Bank, after: int, source: str | None = None, ids_only: bool = False) -> list[Row[Any]]:
    """The rows of some documents written after the version `after`, in order."""
    of = documents.c
    query = select(*((of.id, of.version) if ids_only else of)).where(*_written_after(bank, after, source))
    found: list[Row[Any]] = []
    size = 0
    # Streamed, because so many documents could be gigabytes.
    query = query.order_by(of.version).limit(_PAGE_DOCUMENTS).execution_options(stream_results=True, max_row_buffer=32)
    with db.execute(query) as rows:
        for row in rows:
            size += len(row.id.encode()) if ids_only else document_of(row).ByteSize()
            if found and size > _PAGE_BYTES:
                break
            found.append(row)
    return found


def any_after(db: Connection, bank: Bank, after: int, source: str | None) -> bool:
    return db.scalar(select(documents.c.id).where(*_written_after(bank, after, source)).limit(1)) is not None


def _written_after(bank: Bank, after: int, source: str | None) -> list[ColumnElement[bool]]:
    of = documents.c
    return [of.bank == bank.uuid, of.version > after, *([] if source is None else [of.source == source])]


def preloaded_ids(db: Connection, bank: Bank, source: str) -> list[str]:
    mine = (documents.c.bank == bank.uuid, documents.c.source == source, documents.c.preloaded)
    return list(db.scalars(select(documents.c.id).where(*mine)))


def failed_passages(db: Connection, bank: Bank) -> int:
    failed = (passages.c.bank == bank.uuid, passages.c.failure.is_not(None), passages.c.removed.is_(None))
    return db.execute(select(func.count()).where(*failed)).scalar_one()


def passage_of(row: Row[Any]) -> Passage:
    return Passage(row.number, row.document, row.title, row.text, row.start, row.page, row.metadata)


def document_of(row: Row[Any]) -> api.Document:
    content = {"title": row.title, "text": row.text, "page_starts": row.page_starts, "metadata": row.metadata or None}
    return api.Document(id=row.id, source=row.source, **content)
