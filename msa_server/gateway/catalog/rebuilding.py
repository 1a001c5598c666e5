"""Reindexing: builds a hidden bank from another's text, follows its writes, and takes its place.

The two may switch once the new bank shows all that the old one does. So that steady writes can't put
that off for ever, the old bank's visible version is held still for the last short stretch.

While the model is being changed, the switch waits for the operator, and the new bank may be read meanwhile.
"""

import time
from typing import Any

from sqlalchemy import Connection, Row, Select, select

from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.proto import api
from msa_server.gateway.catalog import banks, listing, log, model_change, purging, reading, schema
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.rows import Author
from msa_server.gateway.catalog.schema import changes, documents, passages, rebuilds
from msa_server.gateway.catalog.writing import Splitter, Writer

_LAST_STRETCH_PASSAGES = 64
_HOLD_SECONDS = 30.0
_MOST_MATCHES = 32


def successor(db: Connection, source: Bank) -> Bank | None:
    uuid = db.scalar(select(rebuilds.c.bank).where(rebuilds.c.source == source.uuid))
    return banks.by_uuid(db, uuid) if uuid else None


def successors(db: Connection) -> dict[str, str]:
    """The UUIDs of the banks that are being built, by those of their sources."""
    return {source: bank for source, bank in db.execute(select(rebuilds.c.source, rebuilds.c.bank))}  # noqa: C416


def resting(db: Connection) -> set[str]:
    """The banks that have copied all there is, and may not switch yet."""
    if not model_change.is_on_trial(db):
        return set()
    source = schema.banks.c
    caught_up = select(rebuilds.c.bank).join(schema.banks, source.uuid == rebuilds.c.source)
    return set(db.scalars(caught_up.where(rebuilds.c.copied == source.version)))


def shown_version(db: Connection, bank: Bank) -> int | None:
    """The latest version of its source that the bank's visible version has all of."""
    return _shown(db.scalar(select(rebuilds.c.matches).where(rebuilds.c.bank == bank.uuid)) or [], bank)


def _shown(matches: list[list[int]], bank: Bank) -> int | None:
    return max((theirs for ours, theirs in matches if ours <= bank.visible_version), default=None)


def begin(db: Connection, source: Bank, fingerprint: Fingerprint, settings: BankSettings) -> Bank:
    """Joins a rebuild with the same aim, and abandons one with another."""
    source = banks.current(db, source)
    bank = successor(db, source)
    if bank and bank.settings == settings and not bank.fingerprint.differences(fingerprint):
        return bank
    abandon(db, source)
    bank = banks.create(db, source.name, fingerprint, settings, Stage.COPYING, source.lineage)
    db.execute(rebuilds.insert().values(bank=bank.uuid, source=source.uuid))
    return bank


def abandon(db: Connection, source: Bank) -> Bank | None:
    """Returns what was being built from it."""
    if bank := successor(db, source):
        banks.discard(db, bank)
    return bank


def next_page(db: Connection, bank: Bank) -> list[api.Document]:
    """Those that the next step is likely to copy, so that they can be split before it takes the catalog."""
    job = db.execute(select(rebuilds).where(rebuilds.c.bank == bank.uuid)).first()
    rows = listing.page(db, banks.current(db, bank), job.copied) if job else []
    return list(map(reading.document_with_origin, rows))


def advance(db: Connection, bank: Bank, split: Splitter) -> bool:
    """One bounded step. True if it has more to do at once, and isn't waiting for the encoding."""
    job = db.execute(select(rebuilds).where(rebuilds.c.bank == bank.uuid)).first()
    if job is None:
        return False
    bank, source = banks.again(db, bank), banks.current(db, bank)
    aimed = job.target is not None and source.visible_version <= job.source_target
    if aimed and bank.visible_version >= job.target:
        copied = job.copied
        while copied < source.version:
            copied = _copy(db, bank, source, copied, split)
        db.execute(rebuilds.delete().where(rebuilds.c.bank == bank.uuid))
        purging.retire(db, source)
        banks.set_stage(db, bank, Stage.SERVING)
        return True

    if job.copied < source.version:
        copied = _copy(db, bank, source, job.copied, split)
        _note(db, job, copied=copied)
        if copied < source.version:
            return True
    if bank.stage == Stage.COPYING:
        banks.set_stage(db, bank, Stage.BUILDING)
    bank = banks.again(db, bank)
    _note(db, job, matches=_with_match(job.matches, bank, source))
    if not aimed and not model_change.is_on_trial(db) and log.pending(db, bank) <= _LAST_STRETCH_PASSAGES:
        _note(db, job, target=bank.version, source_target=source.version, held_until=time.time() + _HOLD_SECONDS)
        return True
    return bool(job.copied < source.version)


def _with_match(matches: list[list[int]], bank: Bank, source: Bank) -> list[list[int]]:
    """Of those that the bank already shows, only the latest is still of use."""
    shown = _shown(matches, bank) or 0
    useful = [match for match in matches if shown <= match[1] < source.version]
    return [*useful[:_MOST_MATCHES], [bank.version, source.version]]


def _copy(db: Connection, bank: Bank, source: Bank, after: int, split: Splitter) -> int:
    """Copies a page of the source's writes, and with the last its deletions. Returns the version reached."""
    writer, rows = Writer(db, banks.again(db, bank), split), listing.page(db, source, after)
    ours = (documents.c.bank == bank.uuid,)
    held = set(db.scalars(select(documents.c.id).where(*ours, documents.c.id.in_([row.id for row in rows]))))
    for row in rows:
        writer.store(reading.document_with_origin(row), Author(row.preloaded, row.owner), replacing=row.id in held)
    if rows and listing.page(db, source, rows[-1].version, most=1):
        writer.finish()
        return int(rows[-1].version)

    theirs = documents.alias()
    kept = select(theirs.c.id).where(theirs.c.bank == source.uuid, theirs.c.id == documents.c.id).exists()
    deleted = select(documents.c.id).where(*ours, ~kept)
    # The log names the latest deletions. Any that it has forgotten take a pass over the whole bank.
    for query in (deleted.where(documents.c.id.in_(_removed_since(source, after))), deleted):
        if writer.documents > source.documents:
            writer.remove_many(db.scalars(query).all())
    writer.finish()
    return source.version


def _removed_since(bank: Bank, version: int) -> Select[Any]:
    of = changes.c
    removals = select(of.number).where(of.bank == bank.uuid, of.removal.is_(True), of.version > version)
    return select(passages.c.document).where(passages.c.bank == bank.uuid, passages.c.number.in_(removals))


def _note(db: Connection, job: Row[Any], **values: object) -> None:
    db.execute(rebuilds.update().where(rebuilds.c.bank == job.bank).values(values))
