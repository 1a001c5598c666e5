"""Tells this catalog's history of a bank from any other.

A catalog that is put back from a backup gives out positions and passage numbers that its shards already
have, for other content. So each transaction stamps its positions with a random mark, which the replicas
store. A replica whose last position has the catalog's mark has the catalog's history.
"""

import secrets

from sqlalchemy import Connection, bindparam, select

from msa_core.proto import node
from msa_server.gateway.catalog.schema import stamps

# A bank's stamps from a position on.
_ONWARD = (
    select(stamps.c.position, stamps.c.mark)
    .where(stamps.c.bank == bindparam("uuid"), stamps.c.position >= bindparam("first"))
    .order_by(stamps.c.position)
)
_NEXT = _ONWARD.limit(1)


def stamp(db: Connection, uuid: str, position: int) -> None:
    """Marks the positions since the last stamp."""
    db.execute(stamps.insert().values(bank=uuid, position=position, mark=secrets.randbits(62) + 1))


def mark_at(db: Connection, uuid: str, position: int) -> int | None:
    """None if the log doesn't reach that far."""
    row = db.execute(_NEXT, {"uuid": uuid, "first": position}).first()
    return row.mark if row else None


def between(db: Connection, uuid: str, after: int, through: int) -> list[node.Stamp]:
    """Those of the positions in (after, through]."""
    rows = db.execute(_ONWARD.where(stamps.c.position < through), {"uuid": uuid, "first": after + 1})
    within = [node.Stamp(position=position, mark=mark) for position, mark in rows]
    return [*within, node.Stamp(position=through, mark=mark_at(db, uuid, through))]
