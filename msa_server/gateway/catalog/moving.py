"""Moves passages off draining shards and onto joining ones.

A move is a removal and an addition at one version, so every request sees the passage exactly once.
"""

from sqlalchemy import Connection, bindparam, select

from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.appending import Appender
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.schema import changes, passages

# New writes queue behind a batch, so the next is logged only once the last is visible.
_BATCH_PASSAGES = 2048
_BATCH_CHUNKS = 8192


def under_way(db: Connection, bank: Bank) -> bool:
    moves = (changes.c.bank == bank.uuid, changes.c.source.is_not(None), changes.c.position > bank.visible_version)
    return db.scalar(select(changes.c.position).where(*moves).limit(1)) is not None


def rebalance(db: Connection, bank: Bank, level: bool) -> bool:
    """Logs the next batch of moves. With `level`, also among the open shards. True once none is wanted."""
    bank = banks.again(db, bank)
    if under_way(db, bank):
        return False
    log, budget = Appender(db, bank), _BATCH_CHUNKS
    moved: list[dict[str, int]] = []
    closed = [shard for shard in bank.shards if shard not in log.open_shards]
    candidates = {shard: _movable(db, bank, shard) for shard in (bank.shards if level else closed)}
    while budget > 0 and len(moved) < _BATCH_PASSAGES and (sources := [s for s, left in candidates.items() if left]):
        source = max(sources, key=lambda shard: (shard in closed, log.load(shard)))
        number, chunks = candidates[source].pop()
        if source in closed or chunks < log.load(source) - log.load(log.emptiest()):
            version = log.position + 2
            moved.append({"n": number, "s": log.add(number, chunks, version, source=source)})
            log.remove(number, chunks, version, source)
            budget -= chunks
    if moved:
        same = (passages.c.bank == bank.uuid, passages.c.number == bindparam("n"))
        db.execute(passages.update().where(*same).values(shard=bindparam("s")), moved)
        log.finish()
    return not moved and not any(map(log.load, closed))


def _movable(db: Connection, bank: Bank, shard: int) -> list[tuple[int, int]]:
    """Some of the shard's passages, as (number, chunks), that it has already been sent."""
    of = passages.c
    there = (of.bank == bank.uuid, of.shard == shard, of.removed.is_(None), of.added <= bank.visible_version)
    return [tuple(row) for row in db.execute(select(of.number, of.chunks).where(*there).limit(_BATCH_PASSAGES))]
