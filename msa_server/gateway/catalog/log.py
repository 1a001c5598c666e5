"""Reads a bank's log for the indexer, and records how far the shards have come."""

import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from msa_core.proto import node
from msa_server.gateway.catalog import banks, history
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.schema import changes, moments, passages, rebuilds

_MAX_CHANGES = 4096


class Reach(NamedTuple):
    """How far a stretch may go."""

    after: int
    until: int
    chunks: int
    # If set, it ends before the first addition that is (False) or isn't (True) a move.
    moves: bool | None = None


class Stretch(NamedTuple):
    through: int
    by_shard: dict[int, node.Stretch]
    chunks: int
    # The shards that its moves leave.
    sources: set[int]


def stretch(db: Connection, bank: Bank, shards: Collection[int], reach: Reach) -> Stretch:
    """The shards' next changes."""
    of, through = changes.c, reach.until
    rows = db.execute(
        select(of.position, of.version, of.shard, of.number, of.removal, of.source, passages.c.chunks)
        .add_columns(passages.c.failure.is_not(None).label("failed"))
        # A removal outlives its passage's row, for the replicas that have yet to hear of it.
        .outerjoin(passages, (passages.c.bank == of.bank) & (passages.c.number == of.number))
        .where(of.bank == bank.uuid, of.position.between(reach.after + 1, reach.until), of.shard.in_(shards))
        .order_by(of.position)
        .limit(_MAX_CHANGES)
    )
    by_shard, sources, chunks = {shard: node.Stretch(after=reach.after) for shard in shards}, set(), 0
    with rows:
        for count, row in enumerate(rows, 1):
            if row.removal:
                by_shard[row.shard].removals.add(number=row.number, version=row.version)
            elif not row.failed:
                if reach.moves not in (None, row.source is not None):
                    through = row.position - 1
                    break
                by_shard[row.shard].additions.add(number=row.number, version=row.version)
                chunks += row.chunks
                sources.add(row.source)
            if chunks >= reach.chunks or count == _MAX_CHANGES:
                through = row.position
                break
    stamps = history.between(db, bank.uuid, reach.after, through)
    for part in by_shard.values():
        part.through = through
        part.stamps.extend(stamps)
    return Stretch(through, by_shard, chunks, sources - {None})


def pending(db: Connection, bank: Bank) -> int:
    """The passages that have yet to become visible. Numbers rise with the log, so the first tells how many."""
    if bank.visible_version == bank.version:
        return 0
    of = changes.c
    new = (of.bank == bank.uuid, of.position > bank.visible_version, of.removal.is_(False), of.source.is_(None))
    first = db.scalar(select(of.number).where(*new, of.position <= bank.version).order_by(of.position).limit(1))
    return 0 if first is None else int(bank.next_number - first)


def tokens(db: Connection, bank: Bank, after: int, through: int) -> int:
    """What it takes to encode that part of the log."""
    within = (changes.c.bank == bank.uuid, changes.c.position.between(after + 1, through))
    return int(db.scalar(select(func.sum(changes.c.tokens)).where(*within)) or 0)


def mark_failed(db: Connection, bank: Bank, reasons: Mapping[int, str]) -> None:
    for number, reason in reasons.items():
        db.execute(
            passages.update().where(passages.c.bank == bank.uuid, passages.c.number == number).values(failure=reason)
        )


def mark_visible(db: Connection, bank: Bank, version: int) -> int:
    """Returns the visible version, which may be held lower while another bank is about to take its place."""
    bank, now = banks.again(db, bank), time.time()
    held = db.scalar(
        select(rebuilds.c.source_target).where(rebuilds.c.source == bank.uuid, rebuilds.c.held_until > now)
    )
    version = version if held is None else min(version, held)
    if version <= bank.visible_version or bank.stage == Stage.RETIRED:
        return bank.visible_version
    mark = history.mark_at(db, bank.uuid, version)
    banks.update(db, bank, visible_version=version, visible_mark=mark, max_chunks=_max_chunks(db, bank, version))
    db.execute(moments.insert().values(bank=bank.uuid, version=version, time=now))
    return version


def _max_chunks(db: Connection, bank: Bank, version: int) -> int:
    """Of the largest passage at that version or a later one."""
    of = passages.c
    readable = (of.bank == bank.uuid, func.coalesce(of.removed, version + 1) > version, of.failure.is_(None))
    return db.scalar(select(of.chunks).where(*readable).order_by(of.chunks.desc()).limit(1)) or 0
