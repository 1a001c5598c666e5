"""What the OpenAI API keeps beside banks. A record is a JSON object that belongs to a key, or goes with a bank."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, or_, select

from msa_server.gateway.catalog.schema import file_parts, records

SCOPE = "records:"
_EXPIRED_PER_STEP = 100


class Kind(StrEnum):
    # Held by a key.
    FILE = "file"
    RESPONSE = "response"
    # Held by a bank.
    STORE = "store"
    STORE_FILE = "store file"
    BATCH = "batch"


OF_BANKS = (Kind.STORE, Kind.STORE_FILE, Kind.BATCH)


@dataclass(frozen=True)
class Record:
    kind: str
    holder: str
    id: str
    body: dict[str, Any]
    created: float = field(default_factory=time.time)
    expires: float | None = None
    size: int = 0


def put(db: Connection, record: Record) -> None:
    db.execute(records.delete().where(*_of(record.kind, record.holder), records.c.id == record.id))
    db.execute(records.insert().values(vars(record)))


def find(db: Connection, kind: Kind, holder: str, id: str) -> Record | None:
    found = _select(db, *_of(kind, holder), records.c.id == id) if id.isprintable() else []
    return found[0] if found else None


def every(db: Connection, kind: Kind, holder: str) -> list[Record]:
    """The oldest first."""
    return _select(db, *_of(kind, holder))


def holders_of(db: Connection, kind: Kind, id: str) -> list[str]:
    return [record.holder for record in _select(db, records.c.id == id) if record.kind == kind]


def delete(db: Connection, kind: str, holder: str, id: str) -> None:
    db.execute(records.delete().where(*_of(kind, holder), records.c.id == id))
    if kind == Kind.FILE:
        db.execute(file_parts.delete().where(file_parts.c.file == id))


def delete_of_bank(db: Connection, name: str) -> None:
    db.execute(records.delete().where(records.c.kind.in_(OF_BANKS), records.c.holder == name))


def expired(db: Connection) -> Sequence[Record]:
    rows = db.execute(select(records).where(records.c.expires <= time.time()).limit(_EXPIRED_PER_STEP))
    return [Record(**row._mapping) for row in rows]


def file_bytes(db: Connection, key: str) -> int:
    return int(db.scalar(select(func.sum(records.c.size)).where(*_of(Kind.FILE, key))) or 0)


def add_part(db: Connection, file: str, number: int, data: bytes) -> None:
    db.execute(file_parts.insert().values(file=file, number=number, data=data))


def part(db: Connection, file: str, number: int) -> bytes:
    """Empty past the file's end."""
    of = file_parts.c
    return db.scalar(select(of.data).where(of.file == file, of.number == number)) or b""


def _of(kind: str, holder: str) -> tuple[ColumnElement[bool], ...]:
    return records.c.kind == kind, records.c.holder == holder


def _select(db: Connection, *conditions: ColumnElement[bool]) -> list[Record]:
    is_live = or_(records.c.expires.is_(None), records.c.expires + 0 > time.time())
    rows = db.execute(select(records).where(*conditions, is_live))
    return sorted((Record(**row._mapping) for row in rows), key=lambda record: (record.created, record.id))
