"""Banks and their routers."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Row, select

from msa_core.errors import Mismatch, NotFound, quoted
from msa_core.fingerprint import Fingerprint, router_hash
from msa_core.proto import node
from msa_server.gateway.bank_settings import BankSettings
from msa_server.gateway.catalog.schema import banks, changes, deleted_banks, documents, passages, routers, shards


@dataclass(frozen=True)
class Bank:
    name: str
    uuid: str
    fingerprint: Fingerprint
    settings: BankSettings
    router: str = ""
    next_number: int = 0
    version: int = 0
    visible_version: int = 0
    max_chunks: int = 0
    chunks: int = 0
    # The first version that has anything on each shard.
    shards: dict[int, int] = field(default_factory=dict)

    @property
    def shard_count(self) -> int:
        return max(self.shards, default=0) + 1

    def to_proto(self) -> node.Bank:
        return node.Bank(
            uuid=self.uuid,
            fingerprint=self.fingerprint.to_proto(),
            router=self.router,
            cosine=self.settings.cosine,
            pooled_kv=self.settings.pooled_kv,
        )


def find(db: Connection, name: str) -> Bank | None:
    row = db.execute(select(banks).where(banks.c.name == name)).first()
    return None if row is None else _bank(db, row)


def get(db: Connection, name: str) -> Bank:
    if bank := find(db, name):
        return bank
    raise NotFound(f"there is no bank {quoted(name)}; adding a document creates it")


def current(db: Connection, bank: Bank) -> Bank:
    """Its latest state, unless it has been deleted, even if another has taken its name."""
    latest = find(db, bank.name)
    if latest is None or latest.uuid != bank.uuid:
        raise NotFound(f"there is no bank {quoted(bank.name)}, or it was deleted meanwhile")
    return latest


def every(db: Connection) -> list[Bank]:
    return [_bank(db, row) for row in db.execute(select(banks).order_by(banks.c.name)).all()]


def ensure(
    db: Connection,
    name: str,
    fingerprint: Fingerprint,
    defaults: BankSettings,
    choose: Callable[[BankSettings], BankSettings],
) -> Bank:
    """Creates the bank if it is new. `choose` may change its settings until it has held a document."""
    bank = find(db, name)
    settings = choose(bank.settings if bank else defaults)
    if bank is None:
        values = {"name": name, "fingerprint": vars(fingerprint), "settings": vars(settings)}
        db.execute(banks.insert().values(uuid=uuid.uuid4().hex, **values))
    elif differing := [key for key, value in vars(settings).items() if value != getattr(bank.settings, key)]:
        if bank.next_number:
            raise Mismatch(
                f"the bank {quoted(name)} is encoded with {differing[0]} = {getattr(bank.settings, differing[0])}; "
                "other settings need a new bank"
            )
        db.execute(banks.update().where(banks.c.name == name).values(settings=vars(settings)))
    return get(db, name)


def delete(db: Connection, name: str) -> Bank:
    bank = get(db, name)
    for table in (changes, passages, documents, shards):
        db.execute(table.delete().where(table.c.bank == bank.uuid))
    db.execute(banks.delete().where(banks.c.uuid == bank.uuid))
    db.execute(routers.delete().where(routers.c.hash.not_in(select(banks.c.router))))
    db.execute(deleted_banks.insert().values(uuid=bank.uuid))
    return bank


def deleted(db: Connection) -> list[str]:
    return list(db.scalars(select(deleted_banks.c.uuid)))


def set_router(db: Connection, bank: Bank, data: bytes) -> None:
    """The first router to be stored stays, because passages may already be encoded with it."""
    name = router_hash(data)
    won = db.execute(banks.update().where(banks.c.uuid == bank.uuid, banks.c.router == "").values(router=name))
    if won.rowcount and db.scalar(select(routers.c.hash).where(routers.c.hash == name)) is None:
        db.execute(routers.insert().values(hash=name, data=data))


def router(db: Connection, name: str) -> bytes:
    return bytes(db.execute(select(routers.c.data).where(routers.c.hash == name)).scalar_one())


def _bank(db: Connection, row: Row[Any]) -> Bank:
    used = db.execute(select(shards).where(shards.c.bank == row.uuid).order_by(shards.c.shard)).all()
    parsed: dict[str, Any] = {
        "fingerprint": Fingerprint(**row.fingerprint),
        "settings": BankSettings.from_json(row.settings),
        "chunks": sum(shard.chunks for shard in used),
        "shards": {shard.shard: shard.first_version for shard in used},
    }
    return Bank(**row._asdict() | parsed)
