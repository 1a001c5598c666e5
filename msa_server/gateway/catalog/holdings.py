"""How many bytes of documents each key owns. A document is the key's that last wrote its text."""

from collections.abc import Mapping

from sqlalchemy import Connection, func, select

from msa_core.errors import OverQuota, quoted
from msa_server.gateway.catalog import records
from msa_server.gateway.catalog.banks import Stage
from msa_server.gateway.catalog.schema import banks, holdings

_SERVED = (
    select(holdings.c.owner, func.sum(holdings.c.bytes).label("bytes"))
    .join(banks, banks.c.uuid == holdings.c.bank)
    .where(banks.c.stage == Stage.SERVING)
    .group_by(holdings.c.owner)
)


def add(db: Connection, uuid: str, changes: Mapping[str, int]) -> None:
    """`changes` has, by owner, the bytes that the bank has gained or lost."""
    for owner, change in changes.items():
        if not owner or not change:
            continue
        own = (holdings.c.bank == uuid, holdings.c.owner == owner)
        if not db.execute(holdings.update().where(*own).values(bytes=holdings.c.bytes + change)).rowcount:
            db.execute(holdings.insert().values(bank=uuid, owner=owner, bytes=change))


def of(db: Connection, owner: str) -> int:
    """With the files that it has uploaded."""
    row = db.execute(_SERVED.where(holdings.c.owner == owner)).first()
    return (int(row.bytes) if row else 0) + records.file_bytes(db, owner)


def require_within(db: Connection, owner: str, quota: int, before: int = 0) -> None:
    """Raises if it now has more bytes than its quota, and than it had `before`."""
    if quota and (held := of(db, owner)) > max(quota, before):
        raise OverQuota(f"the key {quoted(owner)} would have {held} bytes stored, and its storage quota is {quota}")
