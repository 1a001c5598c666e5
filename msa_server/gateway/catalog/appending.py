"""Appends to a bank's log, and keeps count of what each shard holds."""

from typing import Any

from sqlalchemy import Connection

from msa_server.gateway.catalog import banks, history, topology
from msa_server.gateway.catalog.banks import Bank, Share
from msa_server.gateway.catalog.schema import changes, shards


class Appender:
    """Lives for one transaction, in which `bank` was read."""

    def __init__(self, db: Connection, bank: Bank) -> None:
        self.position = bank.version
        self.open_shards = topology.open_shards(db)
        self._db = db
        self._bank = bank
        self._shares = dict(bank.shards)
        self._max_chunks = bank.max_chunks
        self._changes: list[dict[str, Any]] = []

    def load(self, shard: int) -> int:
        return self._shares[shard].chunks if shard in self._shares else 0

    def emptiest(self) -> int:
        return min(self.open_shards, key=self.load)

    def add(self, number: int, chunks: int, version: int, tokens: int = 0, source: int | None = None) -> int:
        """Places the passage, and returns its shard."""
        shard = self.emptiest()
        self._max_chunks = max(self._max_chunks, chunks)
        self._log(shard, chunks, version, number=number, removal=False, tokens=tokens, source=source)
        return shard

    def remove(self, number: int, chunks: int, version: int, shard: int) -> None:
        self._log(shard, -chunks, version, number=number, removal=True, tokens=0, source=None)

    def skip(self) -> int:
        """A version of its own for a write that changes no shard."""
        self.position += 1
        return self.position

    def finish(self, **counters: int) -> int:
        """Returns the bank's new version."""
        db, uuid = self._db, self._bank.uuid
        if self._changes:
            db.execute(changes.insert(), self._changes)
            db.execute(shards.delete().where(shards.c.bank == uuid))
            db.execute(shards.insert(), [{"bank": uuid, "shard": i, **s._asdict()} for i, s in self._shares.items()])
        if self.position != self._bank.version:
            banks.update(db, self._bank, version=self.position, max_chunks=self._max_chunks, **counters)
            history.stamp(db, uuid, self.position)
        return self.position

    def _log(self, shard: int, chunks: int, version: int, **change: Any) -> None:
        share = self._shares.get(shard) or Share(0, version, version)
        self._shares[shard] = Share(share.chunks + chunks, share.first_version, version)
        place = {"bank": self._bank.uuid, "position": self.skip(), "version": version, "shard": shard}
        self._changes.append(place | change)
