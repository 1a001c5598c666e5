"""Finds the document that a person means."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from sqlalchemy import Connection, Row, select

from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.labels import allows
from msa_server.gateway.catalog.reading import visible_in
from msa_server.gateway.catalog.schema import passages
from msa_server.gateway.text.terms import stems_of

# Of a bank's documents, so many are looked through. Any other is found by a search.
_MOST_DOCUMENTS = 100_000


def only_document(db: Connection, bank: Bank, allowed: bytes | None) -> str | None:
    ids: list[str] = []
    for row in _openings(db, bank, allowed, 2 if allowed is None else _MOST_DOCUMENTS):
        ids.append(row.document)
        if len(ids) > 1:
            return None
    return ids[0] if ids and bank.documents <= _MOST_DOCUMENTS else None


def document_named_in(db: Connection, bank: Bank, text: str, allowed: bytes | None) -> str | None:
    """The one whose id, file's name or title is the most of `text`, and at least half."""
    words = set(stems_of(text))
    found = None
    most = len(words) / 2 - 0.5
    for row in _openings(db, bank, allowed) if words else ():
        path = PurePosixPath(row.document)
        for name in {row.document, path.name, path.stem, row.title}:
            own = set(stems_of(name))
            is_bare_number = name.isdigit() and own != words  # As in "in 3 sentences".
            if own <= words and len(own) > most and not is_bare_number:
                found = row.document
                most = len(own)
    return found


def _openings(
    db: Connection, bank: Bank, allowed: bytes | None, most: int = _MOST_DOCUMENTS
) -> Iterator[Row[Any, Any, Any]]:
    """The first passage of each document that the request can see."""
    of = passages.c
    query = select(of.number, of.document, of.title).where(of.bank == bank.uuid, of.start == 0, *visible_in(bank))
    with db.execute(query.order_by(of.number).limit(most)) as rows:
        yield from (row for row in rows if allows(allowed, row.number))
