"""Puts and deletes documents: numbers their passages, places them and logs the changes."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, select

from msa_core.errors import NotFound, quoted
from msa_core.proto import api
from msa_server.gateway.catalog import banks as bank_queries
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.schema import banks, changes, documents, passages, shards


class Draft(NamedTuple):
    """A passage that is about to be stored."""

    text: str
    start: int
    page: int | None
    tokens: int
    chunks: int


# Splits a document, given the number that its first passage will get.
Splitter = Callable[[api.Document, int], list[Draft]]


def put(
    db: Connection, bank: Bank, batch: Sequence[api.Document], split: Splitter, shard_count: int, preloaded: bool
) -> api.PutDocumentsResponse:
    writer, outcome = _Writer(db, bank_queries.current(db, bank), shard_count), api.PutDocumentsResponse()
    for document in batch:
        if _tally(writer, document, preloaded, outcome):
            writer.replace(document, split(document, writer.next_number), preloaded)
    outcome.version = writer.finish()
    return outcome


def preview(db: Connection, bank: Bank, batch: Sequence[api.Document]) -> api.PutDocumentsResponse:
    """What `put` would report."""
    writer, outcome = _Writer(db, bank, 0), api.PutDocumentsResponse(version=bank.version)
    for document in batch:
        _tally(writer, document, False, outcome)
    return outcome


def _tally(writer: "_Writer", document: api.Document, preloaded: bool, outcome: api.PutDocumentsResponse) -> bool:
    """Counts what becomes of the document. True if it is to be stored."""
    old = writer.stored(document.id)
    if old is None:
        outcome.added += 1
        return True
    if old.digest == _digest(document) and not writer.has_failures(document.id):
        outcome.unchanged += 1
        return False
    # A server has one --corpus, so its documents replace those of the one before.
    if document.derived_id and old.source != document.source and not (preloaded and old.preloaded):
        outcome.conflicts.add(id=document.id, held_by=old.source)
        return False
    outcome.replaced += 1
    return True


def _digest(document: api.Document) -> str:
    return hashlib.sha256(json.dumps([document.title, document.text, *document.page_starts]).encode()).hexdigest()


def delete(db: Connection, bank: Bank, ids: Sequence[str]) -> int:
    """Returns the version without them."""
    writer = _Writer(db, bank_queries.current(db, bank), 0)
    for id in ids:
        if not writer.stored(id):
            raise NotFound(f"the bank {quoted(bank.name)} has no document {quoted(id)}; nothing was deleted")
        writer.remove(id, 0)
    return writer.finish()


class _Writer:
    """Keeps the bank's counters and its shards' loads in memory for one transaction."""

    def __init__(self, db: Connection, bank: Bank, shard_count: int) -> None:
        self.next_number = bank.next_number
        self._db = db
        self._uuid = bank.uuid
        self._position = bank.version
        self._max_chunks = bank.max_chunks
        self._first_versions = dict(bank.shards)
        self._shard_count = shard_count
        self._loads = dict.fromkeys(range(shard_count), 0)
        self._loads.update(
            (row.shard, row.chunks) for row in db.execute(select(shards).where(shards.c.bank == bank.uuid))
        )
        self._changes: list[dict[str, Any]] = []

    def stored(self, id: str) -> Row[str, str, bool] | None:
        columns = select(documents.c.digest, documents.c.source, documents.c.preloaded)
        return self._db.execute(columns.where(documents.c.bank == self._uuid, documents.c.id == id)).first()

    def has_failures(self, id: str) -> bool:
        failed = select(passages.c.number).where(self._live(id), passages.c.failure.is_not(None))
        return self._db.execute(failed).first() is not None

    def remove(self, id: str, additions: int) -> int:
        """Returns the version at which it is gone, which waits for the `additions` that replace it."""
        old = self._db.execute(
            select(passages.c.number, passages.c.shard, passages.c.chunks).where(self._live(id))
        ).all()
        version = self._position + len(old) + additions
        for number, shard, chunks in old:
            self._loads[shard] -= chunks
            self._log(version, shard, number, removal=True, tokens=0)
        if old:
            self._db.execute(passages.update().where(self._live(id)).values(removed=version))
            self._db.execute(documents.delete().where(documents.c.bank == self._uuid, documents.c.id == id))
        return version

    def replace(self, document: api.Document, drafts: list[Draft], preloaded: bool) -> None:
        id, version = document.id, self.remove(document.id, len(drafts))
        common = {"bank": self._uuid, "title": document.title}
        content = {"text": document.text, "page_starts": list(document.page_starts), "digest": _digest(document)}
        origin = {"id": id, "version": version, "source": document.source, "preloaded": preloaded}
        self._db.execute(documents.insert(), common | content | origin)
        rows: list[dict[str, Any]] = []
        for draft in drafts:
            shard = min(range(self._shard_count), key=self._loads.__getitem__)
            self._loads[shard] += draft.chunks
            self._first_versions.setdefault(shard, version)
            self._max_chunks = max(self._max_chunks, draft.chunks)
            self._log(version, shard, self.next_number, removal=False, tokens=draft.tokens)
            place = {"number": self.next_number, "shard": shard, "chunks": draft.chunks, "added": version}
            rows.append(common | place | {"document": id, "text": draft.text, "start": draft.start, "page": draft.page})
            self.next_number += 1
        self._db.execute(passages.insert(), rows)

    def finish(self) -> int:
        if self._changes:
            self._db.execute(changes.insert(), self._changes)
            counters = {"version": self._position, "next_number": self.next_number, "max_chunks": self._max_chunks}
            self._db.execute(banks.update().where(banks.c.uuid == self._uuid).values(counters))
            self._db.execute(shards.delete().where(shards.c.bank == self._uuid))
            self._db.execute(
                shards.insert(),
                [
                    {"bank": self._uuid, "shard": shard, "chunks": self._loads[shard], "first_version": version}
                    for shard, version in self._first_versions.items()
                ],
            )
        return self._position

    def _live(self, id: str) -> ColumnElement[bool]:
        return (passages.c.bank == self._uuid) & (passages.c.document == id) & passages.c.removed.is_(None)

    def _log(self, version: int, shard: int, number: int, removal: bool, tokens: int) -> None:
        self._position += 1
        self._changes.append(
            {
                "bank": self._uuid,
                "position": self._position,
                "version": version,
                "shard": shard,
                "number": number,
                "removal": removal,
                "tokens": tokens,
            }
        )
