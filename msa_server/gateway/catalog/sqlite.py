"""A catalog in a SQLite file."""

import contextlib
import sqlite3
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy import URL, Connection, create_engine, event, exc

from msa_core.errors import Corrupt, MsaError, Unavailable
from msa_core.runtime.folders import PRIVATE_FILE, close_to_others, lack_of_space, make_private_folder
from msa_server.gateway.catalog.dialects import READERS, WAIT_SECONDS

# A write-ahead log needs memory that all its users share, which these can't give.
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "afs", "afpfs", "webdav", "davfs", "9p", "ceph", "glusterfs", "lustre", "gpfs", "beegfs"),
    *("virtiofs", "vboxsf", "fuse.sshfs", "fuse.glusterfs", "fuse.ceph", "fuse.juicefs", "fuse.rclone"),
)


class SQLite:
    writers = 1

    def __init__(self, path: Path) -> None:
        make_private_folder(path.parent)
        # SQLite gives the files that it keeps beside this one the same mode.
        with contextlib.suppress(FileExistsError):
            path.touch(PRIVATE_FILE, exist_ok=False)
        close_to_others(*(path.with_name(path.name + suffix) for suffix in ("", "-wal", "-shm")))
        self.name = str(path)
        self._folder = path.parent
        self._journal = "DELETE" if file_system_of(path).startswith(_NETWORK_FILE_SYSTEMS) else "WAL"
        self.engine = create_engine(
            URL.create("sqlite", database=str(path)),
            connect_args={"timeout": WAIT_SECONDS},
            hide_parameters=True,
            pool_size=READERS + self.writers,
        )
        event.listen(self.engine, "connect", self._configure)

    def begin(self, db: Connection, scope: str | None) -> None:
        db.exec_driver_sql("BEGIN" if scope is None else "BEGIN IMMEDIATE")

    def kind_of(self, error: exc.DBAPIError) -> type[MsaError]:
        if isinstance(error, exc.OperationalError):
            return Unavailable
        return Corrupt if type(error.orig) in (sqlite3.DatabaseError, sqlite3.IntegrityError) else MsaError

    def lack_of_space(self) -> str:
        return lack_of_space(self._folder)

    def erase_deleted(self) -> bool:
        with self.engine.connect() as db:
            # Writers wait while a checkpoint does, so it gives up soon.
            db.exec_driver_sql("PRAGMA busy_timeout = 1000")
            is_blocked = db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
            db.exec_driver_sql(f"PRAGMA busy_timeout = {WAIT_SECONDS * 1000}")
        return not is_blocked

    def is_silent(self) -> bool:
        return False

    def hang_up(self) -> None:
        pass

    def hang_up_on_silent(self) -> None:
        pass

    def _configure(self, connection: Any, _record: object) -> None:
        connection.isolation_level = None  # We issue BEGIN ourselves; the driver wouldn't for reads.
        for pragma in (f"journal_mode = {self._journal}", "synchronous = FULL", "secure_delete = ON"):
            connection.execute(f"PRAGMA {pragma}")


def file_system_of(path: Path) -> str:
    """Its type, as `mount` names it."""
    path = path.resolve()
    above = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of two mounts on one folder, the later hides the earlier.
    return str(max(reversed(above), key=lambda mount: len(mount.mountpoint)).fstype) if above else ""
