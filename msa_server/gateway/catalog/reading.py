"""Reads documents and passages."""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, func, or_, select

from msa_core.errors import NotFound, quoted
from msa_core.proto import api
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.schema import documents, passages
from msa_server.gateway.text.templates import Passage

_PAGE_BYTES = 1 << 20
_PAGE_DOCUMENTS = 512


class Counts(NamedTuple):
    documents: int
    passages: int
    failed_passages: int


def visible_passages(db: Connection, bank: Bank, numbers: Collection[int]) -> dict[int, Passage]:
    """Those of `numbers` that exist at the version that `bank` was read at."""
    rows = db.execute(
        select(passages).where(
            passages.c.bank == bank.uuid,
            passages.c.number.in_(numbers),
            passages.c.added <= bank.visible_version,
            or_(passages.c.removed.is_(None), passages.c.removed > bank.visible_version),
            passages.c.failure.is_(None),
        )
    )
    return {row.number: passage_of(row) for row in rows}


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
    return _document(row), sorted(numbers)


def page(db: Connection, bank: Bank, after: int, request: api.ListDocumentsRequest) -> tuple[list[api.Document], int]:
    """Some documents written after the version `after`, and the version of the last."""
    columns = (documents.c.id, documents.c.version) if request.ids_only else documents.columns
    query = select(*columns).where(documents.c.bank == bank.uuid, documents.c.version > after)
    if request.HasField("source"):
        query = query.where(documents.c.source == request.source)
    found: list[api.Document] = []
    size = 0
    with db.execute(query.order_by(documents.c.version).limit(_PAGE_DOCUMENTS)) as rows:
        for row in rows:
            next_document = api.Document(id=row.id) if request.ids_only else _document(row)
            size += next_document.ByteSize()
            if found and size > _PAGE_BYTES:
                break
            found.append(next_document)
            after = row.version
    return found, after


def preloaded_ids(db: Connection, bank: Bank, source: str) -> list[str]:
    mine = (documents.c.bank == bank.uuid, documents.c.source == source, documents.c.preloaded)
    return list(db.scalars(select(documents.c.id).where(*mine)))


def counts(db: Connection, bank: Bank) -> Counts:
    live = (passages.c.bank == bank.uuid, passages.c.removed.is_(None))
    return Counts(
        db.execute(select(func.count()).where(documents.c.bank == bank.uuid)).scalar_one(),
        *db.execute(select(func.count(), func.count(passages.c.failure)).where(*live)).one(),
    )


def passage_of(row: Row[Any]) -> Passage:
    return Passage(row.number, row.document, row.title, row.text, row.start, row.page)


def _document(row: Row[Any]) -> api.Document:
    return api.Document(id=row.id, title=row.title, text=row.text, source=row.source, page_starts=row.page_starts)
