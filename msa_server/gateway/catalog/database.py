"""Opens the catalog and runs transactions off the event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from sqlalchemy import Connection, exc

from msa_core.errors import Corrupt, Unavailable
from msa_server.gateway.catalog.dialects import dialect_of
from msa_server.gateway.catalog.migrations import migrate

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Database:
    def __init__(self, location: Path | str) -> None:
        """`location` is a SQLite file, or a URL. An earlier format is migrated."""
        self._dialect = dialect_of(location)
        self.name = self._dialect.name
        # Writers take turns, and those who wait mustn't use up the readers' threads.
        self._writer = ThreadPoolExecutor(1, "msa-catalog")
        try:
            self._transact(True, lambda db: migrate(db, self.name))
        except BaseException:
            self.close()
            raise

    async def read(self, query: Callable[[Connection, *Arguments], Result], *arguments: *Arguments) -> Result:
        """All of `query` sees one state of the catalog."""
        return await asyncio.to_thread(self._transact, False, lambda db: query(db, *arguments))

    async def write(self, change: Callable[[Connection, *Arguments], Result], *arguments: *Arguments) -> Result:
        """Durable on return, and undone if `change` raises."""
        return await asyncio.wrap_future(self._writer.submit(self._transact, True, lambda db: change(db, *arguments)))

    async def erase_deleted(self) -> None:
        with self._translating():
            await asyncio.wrap_future(self._writer.submit(self._dialect.erase_deleted))

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)
        self._dialect.engine.dispose()

    def _transact(self, writing: bool, work: Callable[[Connection], Result]) -> Result:
        with self._translating(), self._dialect.engine.begin() as db:
            self._dialect.begin(db, writing)
            return work(db)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except exc.DBAPIError as error:
            transient = isinstance(error, exc.OperationalError) or error.connection_invalidated
            cause = str(error.orig).partition("\n")[0]
            raise (Unavailable if transient else Corrupt)(f"can't use the catalog {self.name}: {cause}") from None
