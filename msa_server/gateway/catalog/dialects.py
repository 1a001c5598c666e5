"""What differs between SQLite and PostgreSQL: connecting, and how transactions begin."""

import contextlib
import os
import socket
import zlib
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakSet

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, exc, make_url

from msa_core.errors import InvalidArgument, Unsupported
from msa_core.runtime.folders import PRIVATE_FILE, close_to_others, lack_of_space, make_private_folder

# The scope of a write that no other may overlap.
EVERYTHING = "*"
READERS = 8
_WAIT_SECONDS = 60
# "msa-cat". All writers share this advisory lock, and one of `EVERYTHING` has it alone.
_WRITERS_LOCK = 0x6D73612D636174
# "msa". With a scope's hash, it names the lock of that scope.
_SCOPE_LOCKS = 0x6D7361


class Dialect(Protocol):
    # For messages: it holds no password.
    name: str
    engine: Engine
    # How many can write at once.
    writers: int

    def begin(self, db: Connection, scope: str | None) -> None:
        """A reader has no scope, and sees one state throughout. A writer has its scope to itself, as it now is."""
        ...

    def lack_of_space(self) -> str:
        """Empty unless its disk is ours to see, and is full."""
        ...

    def erase_deleted(self) -> None:
        """Overwrites what deleted rows left in the files, where that is ours to do."""
        ...

    def is_silent(self) -> bool:
        """True if a new connection gets no answer, not even a refusal: the server is frozen or cut off."""
        ...

    def hang_up(self) -> None:
        """Breaks every connection, so that the threads that wait on them return."""
        ...


def dialect_of(location: Path | str) -> Dialect:
    """`location` is a SQLite file, or a URL."""
    if isinstance(location, Path):
        return _SQLite(location)
    try:
        url = make_url(location)
    except (exc.ArgumentError, ValueError):
        url = URL.create("")
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return _PostgreSQL(url)
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return _SQLite(Path(url.database))
    raise InvalidArgument("a catalog's URL is postgresql://USER:PASSWORD@HOST:PORT/DATABASE, or sqlite:///FILE")


class _SQLite:
    writers = 1

    def __init__(self, path: Path) -> None:
        make_private_folder(path.parent)
        # SQLite gives the files that it keeps beside this one the same mode.
        with contextlib.suppress(FileExistsError):
            path.touch(PRIVATE_FILE, exist_ok=False)
        close_to_others(*(path.with_name(path.name + suffix) for suffix in ("", "-wal", "-shm")))
        self.name = str(path)
        self._folder = path.parent
        self.engine = create_engine(
            URL.create("sqlite", database=str(path)),
            connect_args={"timeout": _WAIT_SECONDS},
            hide_parameters=True,
            pool_size=READERS + self.writers,
        )
        event.listen(self.engine, "connect", self._configure)

    def begin(self, db: Connection, scope: str | None) -> None:
        db.exec_driver_sql("BEGIN" if scope is None else "BEGIN IMMEDIATE")

    def lack_of_space(self) -> str:
        return lack_of_space(self._folder)

    def erase_deleted(self) -> None:
        with self.engine.connect() as db:
            # Behind a long reader this gives up, and the write-ahead log is overwritten in its own time.
            db.exec_driver_sql("PRAGMA busy_timeout = 1000")
            db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
            db.exec_driver_sql(f"PRAGMA busy_timeout = {_WAIT_SECONDS * 1000}")

    def is_silent(self) -> bool:
        return False

    def hang_up(self) -> None:
        pass

    @staticmethod
    def _configure(connection: Any, _record: object) -> None:
        connection.isolation_level = None  # We issue BEGIN ourselves; the driver wouldn't for reads.
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON"):
            connection.execute(f"PRAGMA {pragma}")


class _PostgreSQL:
    writers = 6

    def __init__(self, url: URL) -> None:
        self.name = url.set(query={}).render_as_string(hide_password=True)
        url = url.set(drivername="postgresql+psycopg", query={"connect_timeout": "3", **url.query})
        try:
            # A plan that is prepared while a table is empty would go on scanning it once it is large.
            self.engine = create_engine(
                url,
                pool_pre_ping=True,
                pool_size=READERS + self.writers,
                hide_parameters=True,
                connect_args={"prepare_threshold": None},
            )
        except ImportError:
            raise Unsupported("a PostgreSQL catalog needs the `postgres` extra, or `pip install psycopg`") from None
        self._prober = create_engine(url, poolclass=NullPool)
        self._connections: WeakSet[Any] = WeakSet()
        event.listen(self.engine, "connect", lambda connection, _record: self._connections.add(connection))

    def begin(self, db: Connection, scope: str | None) -> None:
        if scope is None:
            db.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            return
        locks = f"pg_advisory_xact_lock({_WRITERS_LOCK})"
        if scope != EVERYTHING:
            own = f"pg_advisory_xact_lock({_SCOPE_LOCKS}, {zlib.crc32(scope.encode()) >> 1})"
            locks = f"{own}, pg_advisory_xact_lock_shared({_WRITERS_LOCK})"
        # The last setting frees the lock from a gateway that froze while holding it.
        db.exec_driver_sql(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
            f"SET LOCAL lock_timeout = '{_WAIT_SECONDS}s';"
            f"SET LOCAL idle_in_transaction_session_timeout = '{2 * _WAIT_SECONDS}s';"
            f"SELECT {locks}"
        )

    def lack_of_space(self) -> str:
        return ""

    def erase_deleted(self) -> None:
        pass  # That is autovacuum's work.

    def is_silent(self) -> bool:
        from psycopg.errors import ConnectionTimeout

        try:
            self._prober.connect().close()
        except exc.DBAPIError as error:
            return isinstance(error.orig, ConnectionTimeout)
        return False

    def hang_up(self) -> None:
        from psycopg import Error

        for connection in list(self._connections):
            with contextlib.suppress(Error, OSError), socket.socket(fileno=os.dup(connection.fileno())) as copy:
                copy.shutdown(socket.SHUT_RDWR)
