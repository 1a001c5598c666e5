"""A catalog in PostgreSQL."""

import contextlib
import os
import re
import socket
import zlib
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import URL, Connection, NullPool, create_engine, event, exc, make_url
from sqlalchemy.engine import ExceptionContext

from msa_core.errors import Corrupt, InvalidArgument, Mismatch, MsaError, Unavailable, Unsupported
from msa_server.gateway.catalog.dialects import EVERYTHING, READERS, URL_FORMS, WAIT_SECONDS

# "msa-cat". All writers share this advisory lock, and one of `EVERYTHING` has it alone.
_WRITERS_LOCK = 0x6D73612D636174
# "msa". With a scope's hash, it names the lock of that scope.
_SCOPE_LOCKS = 0x6D7361
_PARAMETERS = {
    "connect_timeout": "3",
    # Without it, a SQL_ASCII database gives bytes in place of text.
    "client_encoding": "utf8",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
_HOSTS = re.compile(r"(?P<before>[^:]+://(?:.*@)?)(?P<hosts>[^@/?]*,[^@/?]*)(?P<after>[/?][^@]*)?")
_HOST = re.compile(r"\[?(?P<name>.*?)\]?(?::(?P<port>[0-9]+))?")
_READ_ONLY = "25006"
# By SQLSTATE, or by its class.
_KINDS: dict[str, type[MsaError]] = {
    _READ_ONLY: Unavailable,
    "42501": Mismatch,  # A grant is missing.
    "3F000": Mismatch,  # The role may create tables in no schema.
    "XX001": Corrupt,
    "XX002": Corrupt,
    "23": Corrupt,
}
# A connection is silent once it has waited for a server that had nothing to do, at so many looks in a row.
_SILENT_LOOKS = 5


class PostgreSQL:
    writers = 6

    def __init__(self, location: str) -> None:
        url, self.name = _parse(location)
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
        self._prober = create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT")
        # For each connection: since when the server says that it is idle, and how often it has said so.
        self._connections: WeakKeyDictionary[Any, tuple[object, int]] = WeakKeyDictionary()
        self._waited: set[int] = set()
        event.listen(self.engine, "connect", lambda connection, _: self._connections.setdefault(connection, (None, 0)))
        event.listen(self.engine, "handle_error", _leave_standby)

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
            f"SET LOCAL lock_timeout = '{WAIT_SECONDS}s';"
            f"SET LOCAL idle_in_transaction_session_timeout = '{2 * WAIT_SECONDS}s';"
            f"SELECT {locks}"
        )

    def kind_of(self, error: exc.DBAPIError) -> type[MsaError]:
        state = getattr(error.orig, "sqlstate", None) or ""
        is_passing = isinstance(error, exc.OperationalError) or error.connection_invalidated
        return _KINDS.get(state) or _KINDS.get(state[:2]) or (Unavailable if is_passing else MsaError)

    def lack_of_space(self) -> str:
        return ""

    def erase_deleted(self) -> bool:
        return True  # That is autovacuum's work.

    def is_silent(self) -> bool:
        from psycopg.errors import ConnectionTimeout

        try:
            self._prober.connect().close()
        except exc.DBAPIError as error:
            return isinstance(error.orig, ConnectionTimeout)
        return False

    def hang_up(self) -> None:
        for connection in list(self._connections):
            _hang_up(connection)

    def hang_up_on_silent(self) -> None:
        from psycopg import Error

        waiting = {}
        for connection in list(self._connections):
            with contextlib.suppress(Error):  # It has been closed.
                if connection.info.transaction_status.name == "ACTIVE":
                    waiting[connection.info.backend_pid] = connection
        suspects = {pid: connection for pid, connection in waiting.items() if pid in self._waited}
        self._waited = set(waiting)
        if suspects:
            with contextlib.suppress(exc.DBAPIError), self._prober.connect() as db:
                self._question(db, suspects)

    def _question(self, db: Connection, suspects: dict[int, Any]) -> None:
        """Asks the server what it is doing for these connections, by their process ids."""
        rows = db.exec_driver_sql("SELECT pid, state, wait_event, state_change FROM pg_stat_activity").all()
        own: Any = db.connection.driver_connection
        if own.info.backend_pid != db.exec_driver_sql("SELECT pg_backend_pid()").scalar():
            return  # A pooler stands between, and makes up the ids.
        by_pid = {row.pid: row for row in rows}
        for pid, connection in suspects.items():
            row = by_pid.get(pid)
            is_idle = not row or row.wait_event in ("ClientRead", "ClientWrite")
            since = row.state_change if row else "gone"
            known, looks = self._connections[connection]
            looks = is_idle * (looks + 1 if since == known else 1)
            self._connections[connection] = (since, looks)
            if looks >= _SILENT_LOOKS:
                _hang_up(connection)
                db.exec_driver_sql(f"SELECT pg_terminate_backend({pid})")  # That frees its locks.


def _parse(location: str) -> tuple[URL, str]:
    """The URL for SQLAlchemy, which takes several hosts only as parameters, and a name without the password."""
    several = _HOSTS.fullmatch(location)
    try:
        url = make_url(f"{several['before']}HOSTS{several['after'] or ''}" if several else location)
    except (exc.ArgumentError, ValueError):
        raise InvalidArgument(URL_FORMS) from None
    name = url.set(query={}).render_as_string(hide_password=True)
    parameters = dict(_PARAMETERS)
    if several:
        name = name.replace("HOSTS", several["hosts"])
        hosts = [match for host in several["hosts"].split(",") if (match := _HOST.fullmatch(host))]
        parameters["host"] = ",".join(host["name"] for host in hosts)
        parameters["port"] = ",".join(host["port"] or "5432" for host in hosts)
        parameters["target_session_attrs"] = "read-write"
        url = url._replace(host=None)
    return url.set(drivername="postgresql+psycopg", query={**parameters, **url.query}), name


def _leave_standby(context: ExceptionContext) -> None:
    """After a failover our connections may be to a server that now only reads. New ones find the primary."""
    if getattr(context.original_exception, "sqlstate", None) == _READ_ONLY:
        context.is_disconnect = True


def _hang_up(connection: Any) -> None:
    from psycopg import Error

    with contextlib.suppress(Error, OSError), socket.socket(fileno=os.dup(connection.fileno())) as copy:
        copy.shutdown(socket.SHUT_RDWR)
