"""Reads a bank's documents a page at a time, in the order they were written."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from sqlalchemy import Connection, Row, Select, func, or_, select

from msa_core.proto import api
from msa_server.gateway.catalog import labels
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.reading import document_of, unexpired
from msa_server.gateway.catalog.schema import IS_LIVE, documents, passages

_PAGE_BYTES = 1 << 20
_PAGE_DOCUMENTS = 512


class Detail(Enum):
    IDS = auto()
    ORIGINS = auto()
    WHOLE = auto()


@dataclass(frozen=True)
class Listing:
    detail: Detail = Detail.WHOLE
    source: str | None = None
    # If any, only the documents that were read from them.
    files: Collection[str] = ()
    # A filter, as a bit per passage.
    allowed: bytes | None = None
    # What the id or the title must hold, without its case.
    match: str = ""
    with_expired: bool = False

    def wants(self, row: Row[Any]) -> bool:
        """For what the query leaves undecided."""
        if self.allowed is not None and not labels.allows(self.allowed, row.first_number):
            return False
        return not self.match or any(self.match in name.casefold() for name in (row.id, row.title))

    def message_of(self, row: Row[Any]) -> api.Document:
        if self.detail is Detail.IDS:
            return api.Document(id=row.id)
        if self.detail is Detail.WHOLE:
            return document_of(row)
        origin = api.Origin(file=row.file, metadata_keys=row.file_keys, digest=row.digest)
        return api.Document(id=row.id, title=row.title, source=row.source, metadata=row.metadata or None, origin=origin)


EVERYTHING = Listing(with_expired=True)


def page(
    db: Connection, bank: Bank, after: int, listing: Listing = EVERYTHING, most: int | None = None
) -> list[Row[Any]]:
    """The rows of some documents written after the version `after`."""
    query = _query(bank, after, listing)
    most = most or _PAGE_DOCUMENTS
    if listing.allowed is None and not listing.match:
        query = query.limit(most)
    found: list[Row[Any]] = []
    size = 0
    # Streamed, because so many documents could be gigabytes.
    with db.execute(query.execution_options(stream_results=True, max_row_buffer=32)) as rows:
        for row in filter(listing.wants, rows):
            size += listing.message_of(row).ByteSize()
            if found and size > _PAGE_BYTES:
                break
            found.append(row)
            if len(found) == most:
                break
    return found


def _query(bank: Bank, after: int, listing: Listing) -> Select[Any]:
    of = documents.c
    columns = {
        Detail.IDS: (of.id, of.version, of.title),
        Detail.ORIGINS: (of.id, of.version, of.title, of.source, of.file, of.file_keys, of.digest, of.metadata),
        Detail.WHOLE: tuple(of),
    }
    query = select(*columns[listing.detail]).where(of.bank == bank.uuid, of.version > after)
    if not listing.with_expired:
        query = query.where(unexpired(documents))
    if listing.source is not None:
        query = query.where(of.source == listing.source)
    if listing.files:
        query = query.where(or_(of.file.in_(listing.files), of.source.in_(listing.files)))
    if listing.allowed is not None:
        live = (passages.c.bank == of.bank, passages.c.document == of.id, IS_LIVE)
        first_number = select(func.min(passages.c.number)).where(*live).scalar_subquery()
        query = query.add_columns(first_number.label("first_number"))
    return query.order_by(of.version)
