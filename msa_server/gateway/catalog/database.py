"""Opens the catalog and runs transactions off the event loop."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from sqlalchemy import Connection, exc, make_url

from msa_core.errors import InvalidArgument, Mismatch, Unavailable
from msa_core.runtime.fairness import CALLER, FairQueue
from msa_core.runtime.waits import Waits
from msa_server.gateway.catalog.dialects import EVERYTHING, READERS, URL_FORMS, WAIT_SECONDS, Dialect
from msa_server.gateway.catalog.migrations import migrate
from msa_server.gateway.catalog.postgresql import PostgreSQL
from msa_server.gateway.catalog.sqlite import SQLite

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_WATCH_SECONDS = 1.0
# How long a write that failed, and wasn't made again, stays among the warnings.
_WARNING_SECONDS = 600
_TROUBLE = "can't use the catalog"


class Database:
    def __init__(self, location: Path | str, check: Callable[[Connection], None] = lambda _: None) -> None:
        """`location` is a SQLite file, or a URL. An earlier format is migrated, unless `check` then raises."""
        self._dialect = _dialect_of(location)
        self.name = self._dialect.name
        # Writers that wait for their turn mustn't use up the readers' threads.
        self._writers = ThreadPoolExecutor(self._dialect.writers, "msa-catalog")
        self._readers = ThreadPoolExecutor(READERS, "msa-catalog-reader")
        self._reading = FairQueue(READERS)
        # Each scope has one write at a time with the threads, so a busy bank's queue stands before no other's.
        self._scopes: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # The last write that the database couldn't take: its scope, why, and when.
        self._failed_write: tuple[str, str, float] | None = None
        self._waits = Waits()
        self._finished = 0

        def prepare(db: Connection) -> None:
            migrate(db, self.name)
            check(db)

        try:
            self._transact(EVERYTHING, prepare)
        except BaseException:
            self.close()
            raise

    async def read(self, query: Callable[[Connection, *Arguments], Result], *arguments: *Arguments) -> Result:
        """All of `query` sees one state of the catalog."""
        async with self._waits.waiting(), self._reading.turn(CALLER.get()):
            return await self._run(self._readers, lambda: self._transact(None, lambda db: query(db, *arguments)))

    async def write(
        self, scope: str, change: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Durable on return, and undone if `change` raises. It has its scope to itself, on all gateways.

        A scope is a bank's name, which covers the banks that are to replace it, or `EVERYTHING`. Rows that belong
        to no bank have scopes with a colon, which no name has.
        """
        try:
            async with self._waits.waiting(), self._scopes.setdefault(scope, asyncio.Lock()):
                result = await self._run(
                    self._writers, lambda: self._transact(scope, lambda db: change(db, *arguments))
                )
        except (Unavailable, Mismatch) as error:
            if str(error).startswith(_TROUBLE):
                self._failed_write = (scope, str(error), time.monotonic())
            raise
        if self._failed_write and self._failed_write[0] == scope:
            self._failed_write = None
        return result

    async def erase_deleted(self) -> None:
        """Overwrites what deleted rows left in the files, once the readers that began earlier have ended."""
        deadline = time.monotonic() + WAIT_SECONDS
        while not await self.try_to_erase_deleted():
            if time.monotonic() > deadline:
                raise Unavailable(f"deleted rows are still in the files of {self.name}: a long read holds them there")
            await asyncio.sleep(_WATCH_SECONDS)

    async def try_to_erase_deleted(self) -> bool:
        """As `erase_deleted`, but False behind a long reader. Later writes then overwrite the rows."""
        with self._translating():
            async with self._waits.waiting():
                return await self._run(self._writers, self._dialect.erase_deleted)

    def warnings(self) -> list[str]:
        if shortage := self._dialect.lack_of_space():
            return [shortage]
        if self._failed_write and time.monotonic() - self._failed_write[2] < _WARNING_SECONDS:
            return [f"a write has failed: {self._failed_write[1]}"]
        return []

    async def watch(self) -> None:
        """Fails the callers of a server that has gone silent, or of one connection that has. A slow one keeps them."""
        while True:
            finished, waiting = self._finished, len(self._waits)
            await asyncio.sleep(_WATCH_SECONDS)
            if waiting and finished == self._finished and await asyncio.to_thread(self._dialect.is_silent):
                self._waits.give_up(f"{_TROUBLE} {self.name}: it doesn't answer")
                self._dialect.hang_up()
            elif waiting:
                await asyncio.to_thread(self._dialect.hang_up_on_silent)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._writers.shutdown(cancel_futures=True)
        self._dialect.engine.dispose()

    async def _run(self, threads: ThreadPoolExecutor, job: Callable[[], Result]) -> Result:
        result = await asyncio.wrap_future(threads.submit(job))
        self._finished += 1
        return result

    def _transact(self, scope: str | None, work: Callable[[Connection], Result]) -> Result:
        with self._translating(), self._dialect.engine.begin() as db:
            self._dialect.begin(db, scope)
            return work(db)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except exc.DBAPIError as error:
            cause = str(error.orig).partition("\n")[0]
            raise self._dialect.kind_of(error)(f"{_TROUBLE} {self.name}: {cause}") from None


def _dialect_of(location: Path | str) -> Dialect:
    if isinstance(location, Path):
        return SQLite(location)
    if location.startswith(("postgres://", "postgresql://", "postgresql+psycopg://")):
        return PostgreSQL(location)
    with contextlib.suppress(exc.ArgumentError, ValueError):
        url = make_url(location)
        if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
            return SQLite(Path(url.database))
    raise InvalidArgument(URL_FORMS)
