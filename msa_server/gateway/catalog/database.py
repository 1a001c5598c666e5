"""Opens the catalog and runs transactions off the event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from sqlalchemy import Connection, exc

from msa_core.errors import Corrupt, Unavailable
from msa_core.runtime.waits import Waits
from msa_server.gateway.catalog.dialects import dialect_of
from msa_server.gateway.catalog.migrations import migrate

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_READERS = 8
_WATCH_SECONDS = 1.0


class Database:
    def __init__(self, location: Path | str, check: Callable[[Connection], None] = lambda _: None) -> None:
        """`location` is a SQLite file, or a URL. An earlier format is migrated, unless `check` then raises."""
        self._dialect = dialect_of(location)
        self.name = self._dialect.name
        # Writers take turns, and those who wait mustn't use up the readers' threads.
        self._writer = ThreadPoolExecutor(1, "msa-catalog")
        self._readers = ThreadPoolExecutor(_READERS, "msa-catalog-reader")
        self._waits = Waits()
        self._finished = 0

        def prepare(db: Connection) -> None:
            migrate(db, self.name)
            check(db)

        try:
            self._transact(True, prepare)
        except BaseException:
            self.close()
            raise

    async def read(self, query: Callable[[Connection, *Arguments], Result], *arguments: *Arguments) -> Result:
        """All of `query` sees one state of the catalog."""
        return await self._run(self._readers, lambda: self._transact(False, lambda db: query(db, *arguments)))

    async def write(self, change: Callable[[Connection, *Arguments], Result], *arguments: *Arguments) -> Result:
        """Durable on return, and undone if `change` raises."""
        return await self._run(self._writer, lambda: self._transact(True, lambda db: change(db, *arguments)))

    async def erase_deleted(self) -> None:
        with self._translating():
            await self._run(self._writer, self._dialect.erase_deleted)

    async def watch(self) -> None:
        """Fails the callers of a server that has gone silent. One that is only slow keeps them."""
        while True:
            finished, waiting = self._finished, len(self._waits)
            await asyncio.sleep(_WATCH_SECONDS)
            if waiting and finished == self._finished and await asyncio.to_thread(self._dialect.is_silent):
                self._waits.give_up(f"can't use the catalog {self.name}: it doesn't answer")
                self._dialect.hang_up()

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._writer.shutdown(cancel_futures=True)
        self._dialect.engine.dispose()

    async def _run(self, threads: ThreadPoolExecutor, job: Callable[[], Result]) -> Result:
        async with self._waits.waiting():
            result = await asyncio.wrap_future(threads.submit(job))
        self._finished += 1
        return result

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
