"""Which shards the cluster has, and which are being filled or emptied."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from msa_core.errors import InvalidArgument, Mismatch, NotFound
from msa_server.gateway.catalog.schema import banks, shards, topology


class State(StrEnum):
    JOINING = "joining"
    ACTIVE = "active"
    DRAINING = "draining"
    DRAINED = "drained"


class ShardRecord(NamedTuple):
    state: State
    # Over all banks.
    chunks: int = 0
    # None unless it was added while serving.
    nodes: list[str] | None = None


_CHUNKS = select(func.coalesce(func.sum(shards.c.chunks), 0)).where(shards.c.shard == topology.c.shard)
_RECORDS = select(topology, _CHUNKS.scalar_subquery().label("chunks")).order_by(topology.c.shard)


def read(db: Connection) -> dict[int, ShardRecord]:
    rows = db.execute(_RECORDS)
    return {row.shard: ShardRecord(State(row.state), int(row.chunks), row.nodes) for row in rows}


def open_shards(db: Connection) -> list[int]:
    """Those that take new passages."""
    accepting = topology.c.state.in_([State.JOINING, State.ACTIVE])
    return list(db.scalars(select(topology.c.shard).where(accepting).order_by(topology.c.shard)))


def declare(db: Connection, count: int | None) -> dict[int, ShardRecord]:
    """Follows a command line that asks for shards 0 to `count` - 1. None keeps what there is.

    What was done while serving outlasts a restart with the same flags: an added shard stays, and so does a drain.
    """
    known, used = read(db), set(db.scalars(select(shards.c.shard).distinct()))
    if count is None:
        count = 0 if known else 1
    else:
        for shard, record in known.items():
            if shard >= count and (record.nodes is None or record.state == State.DRAINED):
                if shard in used:
                    raise Mismatch(
                        f"the banks are spread over {len(used)} shards, and the cluster has {count}; "
                        f"start it with shard {shard}, and run `msa shard drain {shard}` first"
                    )
                db.execute(topology.delete().where(topology.c.shard == shard))
    for shard in set(range(count)) - set(known):
        db.execute(topology.insert().values(shard=shard, state=State.JOINING if used else State.ACTIVE))
    if not open_shards(db):
        set_state(db, 0, State.JOINING)
    return read(db)


def require_drained(db: Connection, count: int | None) -> None:
    """Before the nodes of the shards from `count` up are taken away."""
    for shard, record in read(db).items():
        if count is not None and shard >= count and record.state != State.DRAINED:
            raise Mismatch(
                f"shard {shard} is {record.state}, so it can't be removed; run `msa shard drain {shard}` first"
            )


def add(db: Connection, shard: int, nodes: Sequence[str]) -> None:
    record = read(db).get(shard)
    if record is None:
        db.execute(topology.insert().values(shard=shard, state=State.JOINING, nodes=list(nodes)))
        return
    set_state(db, shard, State.JOINING)
    if nodes:
        known = list(dict.fromkeys([*(record.nodes or ()), *nodes]))
        db.execute(topology.update().where(topology.c.shard == shard).values(nodes=known))


def drain(db: Connection, shard: int) -> None:
    known, accepting = read(db), open_shards(db)
    if shard not in known:
        raise NotFound(f"there is no shard {shard}; the shards are {', '.join(map(str, known))}")
    if accepting == [shard]:
        raise InvalidArgument(f"shard {shard} is the only one that takes passages; add another first")
    if shard in accepting:
        set_state(db, shard, State.DRAINING)


def release(db: Connection, shard: int) -> bool:
    """Ends the banks' shares of a draining shard that no request can read any more. True if none is left."""
    horizon = select(banks.c.horizon).where(banks.c.uuid == shards.c.bank).scalar_subquery()
    db.execute(shards.delete().where(shards.c.shard == shard, shards.c.chunks == 0, shards.c.last_version <= horizon))
    return db.scalar(select(shards.c.shard).where(shards.c.shard == shard).limit(1)) is None


def set_state(db: Connection, shard: int, state: State, was: State | None = None) -> None:
    """With `was`, only if nobody has changed it since."""
    unchanged = [topology.c.state == was] if was else []
    db.execute(topology.update().where(topology.c.shard == shard, *unchanged).values(state=state))
