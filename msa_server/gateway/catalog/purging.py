"""Deletes what no request can read any more: removed passages, and banks that were replaced."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Select, func, select

from msa_server.gateway.catalog import banks, leases, schema
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.schema import changes, labels, moments, passages, relabellings

_REMOVALS_PER_STEP = 2000
# A bank that only grows has nothing to purge but the records of its versions, which can wait until there are so many.
_VERSIONS_KEPT = 4096


class Readers(NamedTuple):
    """What a gateway knows of the requests that may be reading a bank."""

    gateway: str
    # The earliest version that its own requests read.
    oldest: int | None
    # By when, in seconds after a request begins, any gateway is trusted to have taken its lease.
    grace: float


def unread_until(db: Connection, bank: Bank, readers: Readers) -> int:
    """No request reads an earlier version than this, or ever will. Past the last, if none reads the bank at all."""
    settled = (moments.c.bank == bank.uuid, moments.c.time <= time.time() - readers.grace)
    bounds = [db.scalar(select(func.max(moments.c.version)).where(*settled)) or 0, readers.oldest]
    return min(bound for bound in (*bounds, leases.oldest_read(db, bank, readers.gateway)) if bound is not None)


def purgeable(db: Connection, grace: float) -> set[str]:
    """The banks that have something to purge unless a request reads it, in one query for all."""
    stored = schema.banks.c
    removal = _removals(stored.uuid, stored.horizon, stored.visible_version).exists()
    has_piled_up = stored.visible_version - stored.horizon > _VERSIONS_KEPT
    settled = select(moments.c.version).where(moments.c.bank == stored.uuid, moments.c.time <= time.time() - grace)
    return set(db.scalars(select(stored.uuid).where(has_piled_up | removal, settled.limit(1).exists())))


def is_due(db: Connection, bank: Bank) -> bool:
    """True if a removal that had been written when `bank` was read, visible or not, hasn't been purged."""
    horizon = banks.again(db, bank).horizon
    return db.scalar(_removals(bank.uuid, horizon, bank.version).limit(1)) is not None


def retire(db: Connection, bank: Bank) -> None:
    """Takes it out of service. It can be discarded once `unread_until` is past its last version."""
    banks.set_stage(db, bank, Stage.RETIRED)
    db.execute(moments.insert().values(bank=bank.uuid, version=bank.version + 1, time=time.time()))


def purge(db: Connection, bank: Bank, readers: Readers) -> int:
    """Moves the horizon on by a bounded step. Returns how many removals it passed.

    A removal's own row stays, with only a number in it, for the replicas that have yet to apply it.
    """
    bank = banks.again(db, bank)
    horizon = unread_until(db, bank, readers)
    if horizon <= bank.horizon or bank.stage == Stage.RETIRED:
        return 0
    removals = _removals(bank.uuid, bank.horizon, horizon).order_by(changes.c.version)
    if cut := db.execute(removals.offset(_REMOVALS_PER_STEP).limit(1)).first():
        horizon = cut.version
    rows = db.execute(_removals(bank.uuid, bank.horizon, horizon)).all()
    for start in range(0, len(rows), _REMOVALS_PER_STEP):
        _erase(db, bank, rows[start : start + _REMOVALS_PER_STEP], horizon)
    for table in (moments, relabellings):
        db.execute(table.delete().where(table.c.bank == bank.uuid, table.c.version <= horizon))
    banks.update(db, bank, horizon=horizon)
    return len(rows)


def _erase(db: Connection, bank: Bank, removals: Sequence[Row[Any]], horizon: int) -> None:
    """Each statement names its rows by one index's columns alone, which leaves a planner no worse choice."""
    of = changes.c
    numbers = [row.number for row in removals]
    ends = {(row.number, row.shard): row.position for row in sorted(removals, key=lambda row: row.position)}
    logged = select(of.number, of.shard, of.position, of.removal).where(of.bank == bank.uuid, of.number.in_(numbers))
    undone = [
        position
        for number, shard, position, removal in db.execute(logged)
        if not removal and position < ends.get((number, shard), 0)
    ]
    db.execute(changes.delete().where(of.bank == bank.uuid, of.position.in_(undone)))

    # A removal that is half of a move leaves its passage alive.
    own = passages.c.bank == bank.uuid
    stored = db.execute(select(passages.c.number, passages.c.removed).where(own, passages.c.number.in_(numbers)))
    dead = [number for number, removed in stored if removed is not None and removed <= horizon]
    db.execute(labels.delete().where(labels.c.bank == bank.uuid, labels.c.first.in_(dead)))
    db.execute(passages.delete().where(own, passages.c.number.in_(dead)))


def _removals(uuid: object, after: object, through: object) -> Select[Any]:
    """Those of the versions in (after, through]. Each argument is a value or a column."""
    of = changes.c
    within = (of.bank == uuid, of.removal.is_(True), of.version > after, of.version <= through)
    return select(of.number, of.shard, of.position, of.version).where(*within)
