"""What is left of deleted banks: their rows go a step at a time, and then the record that there was such a bank."""

import time

from sqlalchemy import Connection, or_, select

from msa_server.gateway.catalog.schema import (
    changes,
    deleted_banks,
    documents,
    labels,
    moments,
    passages,
    relabellings,
    stamps,
)

SCOPE = "deleted:"
# A replica that is away for longer keeps its files of the banks that were deleted meanwhile.
REMEMBERED_SECONDS = 30 * 24 * 3600
_ROWS_PER_STEP = 2000
# Each table with a column that an index orders a bank's rows by.
_ORDERS = (
    documents.c.version,
    passages.c.number,
    labels.c.first,
    changes.c.position,
    stamps.c.position,
    moments.c.version,
    relabellings.c.version,
)


def unerased(db: Connection) -> list[str]:
    return list(db.scalars(select(deleted_banks.c.uuid).where(deleted_banks.c.erased.is_(None))))


def erase_some(db: Connection, uuid: str) -> bool:
    """Of a bank that has been discarded. True once no row is left."""
    for order in _ORDERS:
        table = order.table
        own = table.c.bank == uuid
        cut = db.scalar(select(order).where(own).order_by(order).offset(_ROWS_PER_STEP).limit(1))
        if cut is not None:
            db.execute(table.delete().where(own, order <= cut))
            return False
        db.execute(table.delete().where(own))
    now = time.time()
    db.execute(deleted_banks.update().where(deleted_banks.c.uuid == uuid).values(erased=now))
    db.execute(deleted_banks.delete().where(deleted_banks.c.erased < now - REMEMBERED_SECONDS))
    return True


def deleted_since(db: Connection, moment: float) -> set[str]:
    erased = deleted_banks.c.erased
    return set(db.scalars(select(deleted_banks.c.uuid).where(or_(erased.is_(None), erased >= moment))))
