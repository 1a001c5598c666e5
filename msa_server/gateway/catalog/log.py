"""Reads a bank's log for the indexer, and records how far the shards have come."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.reading import passage_of
from msa_server.gateway.catalog.schema import banks, changes, passages
from msa_server.gateway.text.templates import Passage

_MAX_CHANGES = 4096


class Change(NamedTuple):
    version: int
    shard: int
    removal: bool
    passage: Passage


class Backlog(NamedTuple):
    passages: int
    tokens: int


def stretch(
    db: Connection, bank: Bank, shards: Collection[int], after: int, until: int, tokens: int
) -> tuple[list[Change], int]:
    """The shards' changes in (after, through], and `through`: `until`, or where `tokens` are spent."""
    query = (
        select(passages, changes.c.position, changes.c.version, changes.c.removal, changes.c.tokens)
        .join(passages, (passages.c.bank == changes.c.bank) & (passages.c.number == changes.c.number))
        .where(changes.c.bank == bank.uuid, changes.c.position.between(after + 1, until), changes.c.shard.in_(shards))
        .order_by(changes.c.position)
    )
    found = []
    with db.execute(query) as rows:
        for row in rows:
            if row.failure is None or row.removal:
                found.append(Change(row.version, row.shard, row.removal, passage_of(row)))
                tokens -= row.tokens
            if tokens <= 0 or len(found) == _MAX_CHANGES:
                return found, row.position
    return found, until


def backlog(db: Connection, bank: Bank, after: int) -> Backlog:
    later = (changes.c.bank == bank.uuid, changes.c.position > after, ~changes.c.removal)
    return Backlog(*db.execute(select(func.count(), func.coalesce(func.sum(changes.c.tokens), 0)).where(*later)).one())


def sample(db: Connection, bank: Bank, tokens: int) -> list[Passage]:
    """Passages from all over the bank, about `tokens` in all."""
    stride = max(1, -(-backlog(db, bank, 0).tokens // tokens))
    rows = db.execute(
        select(passages)
        .where(passages.c.bank == bank.uuid, passages.c.removed.is_(None), passages.c.number % stride == 0)
        .order_by(passages.c.number)
    )
    return [passage_of(row) for row in rows]


def mark_failed(db: Connection, bank: Bank, reasons: Mapping[int, str]) -> None:
    for number, reason in reasons.items():
        db.execute(
            passages.update().where(passages.c.bank == bank.uuid, passages.c.number == number).values(failure=reason)
        )


def mark_visible(db: Connection, bank: Bank, version: int) -> None:
    behind = (banks.c.uuid == bank.uuid, banks.c.visible_version < version)
    db.execute(banks.update().where(*behind).values(visible_version=version))
