"""Deletes what no request can read any more: removed passages, and banks that were replaced."""

import time
from typing import NamedTuple

from sqlalchemy import BigInteger, Connection, bindparam, func, select

from msa_server.gateway.catalog import banks, leases, schema
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.schema import changes, labels, moments, passages

_REMOVALS_PER_STEP = 2000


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


def with_old_versions(db: Connection, grace: float) -> set[str]:
    """The banks that have a version to purge unless a request reads it, in one query for all."""
    stored = schema.banks.c
    settled = (moments.c.time <= time.time() - grace, moments.c.version > stored.horizon)
    return set(db.scalars(select(moments.c.bank).where(moments.c.bank == stored.uuid, *settled).distinct()))


def is_due(db: Connection, bank: Bank) -> bool:
    """True if a removal has become visible, and hasn't been purged."""
    of = changes.c
    due = (of.bank == bank.uuid, of.removal.is_(True), of.version.between(bank.horizon + 1, bank.visible_version))
    return db.scalar(select(of.number).where(*due).limit(1)) is not None


def retire(db: Connection, bank: Bank) -> None:
    """Takes it out of service. It can be discarded once `unread_until` is past its last version."""
    banks.set_stage(db, bank, Stage.RETIRED)
    db.execute(moments.insert().values(bank=bank.uuid, version=bank.version + 1, time=time.time()))


def purge(db: Connection, bank: Bank, readers: Readers) -> int:
    """Moves the horizon on by a bounded step. Returns how many removals it passed.

    A removal's own row stays, with only a number in it, for the replicas that have yet to apply it.
    """
    bank, of = banks.again(db, bank), changes.c
    horizon = unread_until(db, bank, readers)
    if horizon <= bank.horizon or bank.stage == Stage.RETIRED:
        return 0
    removals = select(of.number, of.shard, of.position).where(
        of.bank == bank.uuid, of.removal.is_(True), of.version > bank.horizon
    )
    cut = db.scalar(removals.with_only_columns(of.version).order_by(of.version).offset(_REMOVALS_PER_STEP).limit(1))
    horizon = min(horizon, cut or horizon)
    rows = [{"n": n, "s": s, "p": p} for n, s, p in db.execute(removals.where(of.version <= horizon))]
    if rows:
        number = bindparam("n", type_=BigInteger)
        undone = (of.bank == bank.uuid, of.number == number, of.shard == bindparam("s"), of.position < bindparam("p"))
        db.execute(changes.delete().where(*undone, of.removal.is_(False)), rows)
        # A removal that is half of a move leaves its passage alive.
        dead = (passages.c.bank == bank.uuid, passages.c.number == number, passages.c.removed <= horizon)
        labelled = (labels.c.bank == bank.uuid, labels.c.first == number)
        db.execute(labels.delete().where(*labelled, select(passages.c.number).where(*dead).exists()), rows)
        db.execute(passages.delete().where(*dead), rows)
    db.execute(moments.delete().where(moments.c.bank == bank.uuid, moments.c.version <= horizon))
    banks.update(db, bank, horizon=horizon)
    return len(rows)
