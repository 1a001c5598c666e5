"""Opens the catalog and runs transactions off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from sqlalchemy import URL, Connection, create_engine, event, exc, select

from msa_core.errors import Corrupt, Mismatch, Unavailable
from msa_server.gateway.catalog import schema

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Database:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 60})
        event.listen(self._engine, "connect", _configure)
        # SQLite takes one writer at a time, and those who wait mustn't use up the readers' threads.
        self._writer = ThreadPoolExecutor(1, "msa-catalog")
        self._transact("BEGIN IMMEDIATE", self._prepare)

    async def read(self, query: Callable[[Connection, *Arguments], Result], *arguments: *Arguments) -> Result:
        """All of `query` sees one state of the catalog."""
        return await asyncio.to_thread(self._transact, "BEGIN", lambda db: query(db, *arguments))

    async def write(self, change: Callable[[Connection, *Arguments], Result], *arguments: *Arguments) -> Result:
        """Durable on return, and undone if `change` raises."""
        return await asyncio.wrap_future(
            self._writer.submit(self._transact, "BEGIN IMMEDIATE", lambda db: change(db, *arguments))
        )

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)
        self._engine.dispose()

    def _transact(self, begin: str, work: Callable[[Connection], Result]) -> Result:
        try:
            with self._engine.begin() as db:
                db.exec_driver_sql(begin)
                return work(db)
        except exc.OperationalError as error:
            raise Unavailable(f"can't use the catalog {self._path}: {error.orig}") from None
        except exc.DatabaseError as error:
            raise Corrupt(f"can't use the catalog {self._path}: {error.orig}") from None

    def _prepare(self, db: Connection) -> None:
        schema.format_version.create(db, checkfirst=True)
        version = db.scalar(select(schema.format_version.c.version))
        if version is None:
            schema.metadata.create_all(db)
            db.execute(schema.format_version.insert().values(version=schema.FORMAT_VERSION))
        elif version != schema.FORMAT_VERSION:
            raise Mismatch(f"{self._path} has format {version}; this release reads {schema.FORMAT_VERSION}")


def _configure(connection: Any, _record: object) -> None:
    connection.isolation_level = None  # We issue BEGIN ourselves; the driver wouldn't for reads.
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
