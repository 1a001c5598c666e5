"""Puts and removes documents: numbers their passages, places them and logs the changes."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from msa_core.errors import PermissionDenied, quoted
from msa_core.proto import api
from msa_server.gateway.catalog import banks, holdings, ownership
from msa_server.gateway.catalog.appending import Appender
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.filters import Filter, holds
from msa_server.gateway.catalog.ownership import Stored
from msa_server.gateway.catalog.rows import Author, Draft, Rows, origin_columns, time_columns
from msa_server.gateway.catalog.schema import IS_LIVE, documents, labels, passages, rebuilds, relabellings
from msa_server.metadata import plain
from msa_server.sources import content_digest

# Splits a document for a bank, given the number that its first passage will get.
Splitter = Callable[[Bank, api.Document, int], list[Draft]]

_RUN_DOCUMENTS = 1000


class _Change(Enum):
    NEW = auto()
    TEXT = auto()
    METADATA = auto()
    ORIGIN = auto()


class Bounds(NamedTuple):
    """What a writer's key holds it to."""

    # The most bytes that it may have stored, or 0.
    quota: int = 0
    # The only documents that it may touch.
    filter: Filter | None = None


_UNBOUNDED = Bounds()


def put(
    db: Connection,
    bank: Bank,
    batch: Sequence[api.Document],
    split: Splitter,
    author: Author,
    bounds: Bounds = _UNBOUNDED,
) -> tuple[Bank, api.PutDocumentsResponse]:
    """Also returns the bank that took the write, which is another once this one has been reindexed."""
    fingerprint, bank, outcome = bank.fingerprint, banks.current(db, bank), api.PutDocumentsResponse()
    banks.require_model(bank, fingerprint)
    held_before = holdings.of(db, author.owner) if bounds.quota else 0
    writer = Writer(db, bank, split)
    for run in _distinct_runs(batch):
        writer.flush()
        for document, change in _changed(db, bank, run, outcome, bounds.filter):
            match change:
                case _Change.ORIGIN:
                    writer.note_origin(document, author.preloaded)
                case _Change.METADATA:
                    writer.relabel(document)
                    writer.note_origin(document, author.preloaded)
                case _:
                    writer.store(_dated(document), author, replacing=change is _Change.TEXT)
    outcome.version = writer.finish()
    holdings.require_within(db, author.owner, bounds.quota, held_before)
    return bank, outcome


def preview(
    db: Connection, bank: Bank, batch: Sequence[api.Document], within: Filter | None = None
) -> tuple[api.PutDocumentsResponse, list[api.Document]]:
    """What `put` would report, and the documents that it would split."""
    outcome = api.PutDocumentsResponse(version=bank.version)
    changed = [entry for run in _distinct_runs(batch) for entry in _changed(db, bank, run, outcome, within)]
    return outcome, [document for document, change in changed if change in (_Change.NEW, _Change.TEXT)]


def _dated(document: api.Document) -> api.Document:
    if not document.HasField("time"):
        document = copy.copy(document)
        document.time.GetCurrentTime()
    return document


def _distinct_runs(batch: Iterable[api.Document]) -> Iterator[list[api.Document]]:
    run: dict[str, api.Document] = {}
    for document in batch:
        if document.id in run or len(run) == _RUN_DOCUMENTS:
            yield list(run.values())
            run = {}
        run[document.id] = document
    yield list(run.values())


def _changed(
    db: Connection, bank: Bank, run: list[api.Document], outcome: api.PutDocumentsResponse, within: Filter | None
) -> list[tuple[api.Document, _Change]]:
    """Counts what becomes of each document. Returns those that change the catalog, as they are to be stored."""
    ids, of = [document.id for document in run], documents.c
    columns = select(*(of[name] for name in Stored._fields))
    stored = {row.id: Stored(*row) for row in db.execute(columns.where(of.bank == bank.uuid, of.id.in_(ids)))}
    failures = (passages.c.bank == bank.uuid, passages.c.failure.is_not(None), IS_LIVE)
    failed = set(db.scalars(select(passages.c.document).where(*failures))) if stored else set()
    changed = []
    for document in run:
        old = stored.get(document.id)
        if old is None:
            outcome.added += 1
            changed.append((document, _Change.NEW))
            continue
        if within and not holds(within, old.metadata):
            raise PermissionDenied(f"the id {quoted(document.id)} is held by a document outside the key's filter")
        allowed = ownership.may_replace(document, old)
        stale = document.id in failed or _gains_structure(db, bank, document, old)
        wanted, change = _compare(document, old, stale)
        if change in (None, _Change.ORIGIN):
            outcome.unchanged += 1
        elif allowed:
            outcome.replaced += 1
        else:
            outcome.conflicts.add(id=document.id, held_by=ownership.holder_of(old))
        if change and allowed:
            changed.append((wanted, change))
    return changed


def _gains_structure(db: Connection, bank: Bank, new: api.Document, old: Stored) -> bool:
    """True if it is now known to be Markdown, and has passages that were encoded without their headings."""
    if not new.markdown or old.layout.get("markdown"):
        return False
    of = passages.c
    later = select(of.number).where(of.bank == bank.uuid, of.document == new.id, IS_LIVE, of.start > 0)
    return db.scalar(later.limit(1)) is not None


def _compare(new: api.Document, old: Stored, stale: bool) -> tuple[api.Document, _Change | None]:
    """The document as it would be stored, and the most that this changes. A `stale` one is encoded again anyway."""
    same_text = old.digest == content_digest(new) and not stale
    if new.HasField("origin"):
        new = ownership.with_given_metadata(new, old)
    elif same_text:
        new = ownership.with_stored_origin(new, old)
    if not same_text:
        return new, _Change.TEXT
    times = time_columns(new)
    same_times = times["expires"] == old.expires and times["time"] in (None, old.time)
    if not same_times or json.dumps(old.metadata) != json.dumps(plain(new.metadata)):
        return new, _Change.METADATA
    same_origin = (new.source, *origin_columns(new).values()) == (old.source, old.file, old.file_keys, old.layout)
    return new, None if same_origin else _Change.ORIGIN


class Writer:
    """Lives for one transaction, in which `bank` was read. `flush` before touching an id a second time."""

    def __init__(self, db: Connection, bank: Bank, split: Splitter) -> None:
        self._db = db
        self._bank = bank
        self._split = split
        self._log = Appender(db, bank)
        self._rows = Rows(db, bank.uuid)
        self._next_number, self.documents, self._passages = bank.next_number, bank.documents, bank.passages

    def store(self, document: api.Document, author: Author, replacing: bool) -> None:
        first = self._next_number
        drafts = self._split(self._bank, document, first)
        if replacing:
            self.remove([document.id], len(drafts))
        version = self._log.position + len(drafts)
        placed = [(d, self._log.add(number, d.chunks, version, d.tokens)) for number, d in enumerate(drafts, first)]
        self._rows.add(document, author, version, first, placed)
        self._next_number += len(drafts)
        self.documents += 1
        self._passages += len(drafts)

    def remove(self, ids: Sequence[str], additions: int = 0) -> None:
        """They go at one version, that of the last of the `additions` that replace them."""
        of = passages.c
        old = sorted(self._db.execute(select(of.number, of.chunks, of.shard, of.document).where(self._live(*ids))))
        version = self._log.position + len(old) + additions
        for number, chunks, shard, _ in old:
            self._log.remove(number, chunks, version, shard)
        self._db.execute(passages.update().where(self._live(*ids)).values(removed=version))
        deletion = documents.delete().where(self._document(*ids)).returning(documents.c.owner, documents.c.size)
        for owner, size in self._db.execute(deletion):
            self._rows.held[owner] -= size
        self.documents -= len({row.document for row in old})
        self._passages -= len(old)

    def remove_many(self, ids: Sequence[str]) -> None:
        """As `remove`, with a version for each run, since a purge takes a whole version in one step."""
        for start in range(0, len(ids), _RUN_DOCUMENTS):
            self.remove(ids[start : start + _RUN_DOCUMENTS])

    def relabel(self, document: api.Document) -> None:
        """New metadata or times for the same text. The passages keep their numbers, and filters see it at once."""
        db, metadata = self._db, plain(document.metadata)
        values = {"metadata": metadata, **time_columns(document)}
        if values["time"] is None:
            del values["time"]
        numbers = db.scalars(select(passages.c.number).where(self._live(document.id))).all()
        db.execute(passages.update().where(self._live(document.id)).values(values))
        version = self._log.skip()
        db.execute(documents.update().where(self._document(document.id)).values(version=version, **values))
        span = {"first": min(numbers), "count": len(numbers)}
        db.execute(relabellings.insert().values(bank=self._bank.uuid, version=version, **span))
        db.execute(labels.delete().where(labels.c.bank == self._bank.uuid, labels.c.first == min(numbers)))
        self._rows.label(metadata, min(numbers), len(numbers))

    def note_origin(self, document: api.Document, preloaded: bool) -> None:
        """It changes nothing that a request reads, and so takes no version that a rebuild could follow."""
        values = {"source": document.source, **origin_columns(document), **({"preloaded": True} if preloaded else {})}
        successors = self._db.scalars(select(rebuilds.c.bank).where(rebuilds.c.source == self._bank.uuid))
        copies = (documents.c.bank.in_([self._bank.uuid, *successors]), documents.c.id == document.id)
        self._db.execute(documents.update().where(*copies).values(values))

    def flush(self) -> None:
        self._rows.flush()

    def finish(self) -> int:
        """Returns the bank's new version."""
        self.flush()
        return self._log.finish(next_number=self._next_number, documents=self.documents, passages=self._passages)

    def _document(self, *ids: str) -> ColumnElement[bool]:
        return (documents.c.bank == self._bank.uuid) & documents.c.id.in_(ids)

    def _live(self, *ids: str) -> ColumnElement[bool]:
        return (passages.c.bank == self._bank.uuid) & passages.c.document.in_(ids) & IS_LIVE
