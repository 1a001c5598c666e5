"""What gateways tell each other: which versions they read, and who encodes a bank's backlog."""

import time
from collections.abc import Mapping

from sqlalchemy import Connection, func, select

from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.schema import leases

SECONDS = 10.0
# Of the writes that touch a gateway's leases on all banks.
SCOPE = "leases:"


def set_reading(db: Connection, gateway: str, oldest: Mapping[str, int]) -> None:
    """`oldest` has, by bank, the earliest version that the gateway's requests read."""
    now = time.time()
    db.execute(
        leases.delete().where(leases.c.kind == "reading", (leases.c.gateway == gateway) | (leases.c.expires < now))
    )
    for uuid, version in oldest.items():
        lease = {"bank": uuid, "gateway": gateway, "kind": "reading", "version": version, "expires": now + SECONDS}
        db.execute(leases.insert(), lease)


def oldest_read(db: Connection, bank: Bank, gateway: str) -> int | None:
    """By the other gateways' requests."""
    others = (leases.c.bank == bank.uuid, leases.c.gateway != gateway, leases.c.expires > time.time())
    version = db.scalar(select(func.min(leases.c.version)).where(leases.c.kind == "reading", *others))
    return None if version is None else int(version)


def encoder(db: Connection, bank: Bank, grace: float = 0.0) -> str:
    """The gateway whose claim holds, or did `grace` seconds ago. Empty if there is none."""
    claim = (leases.c.bank == bank.uuid, leases.c.kind == "encoding", leases.c.expires > time.time() - grace)
    return str(db.scalar(select(leases.c.gateway).where(*claim)) or "")


def claim(db: Connection, bank: Bank, gateway: str) -> bool:
    """False if another gateway is at it. This only saves work: doing it twice is harmless."""
    if encoder(db, bank) not in ("", gateway):
        return False
    db.execute(leases.delete().where(leases.c.bank == bank.uuid, leases.c.kind == "encoding"))
    db.execute(leases.insert().values(bank=bank.uuid, gateway=gateway, kind="encoding", expires=time.time() + SECONDS))
    return True


def release(db: Connection, gateway: str) -> None:
    db.execute(leases.delete().where(leases.c.gateway == gateway))
