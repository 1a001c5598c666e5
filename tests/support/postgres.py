"""A PostgreSQL server of the tests' own, on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import psycopg


def find_programs():
    """Debian keeps the server off the PATH."""
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    return next((Path(path).resolve().parent for path in found if path), None)


class Postgres:
    def __init__(self, programs, folder):
        self._programs, self._folder = programs, folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._run("initdb", "--username=msa", "--auth=trust", "--no-sync")

    def start(self):
        options = f"-p {self._port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log", "--options", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    @contextlib.contextmanager
    def frozen(self):
        postmaster = psutil.Process(int((self._folder / "data" / "postmaster.pid").read_text().split()[0]))
        postmaster.suspend()
        children = postmaster.children()
        try:
            for child in children:
                child.suspend()
            yield
        finally:
            for process in (*children, postmaster):
                process.resume()

    def new_database(self):
        """Returns its URL."""
        name, server = f"test_{uuid.uuid4().hex}", f"postgresql://msa@127.0.0.1:{self._port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run(self, program, *arguments):
        command = [self._programs / program, *arguments, "--pgdata", self._folder / "data"]
        # PostgreSQL refuses to run as root. With subprocess's own `user`, gRPC's fork handlers can crash the child.
        if os.geteuid() == 0:
            command = ["setpriv", "--reuid=nobody", *command]
        result = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr


@contextlib.contextmanager
def running_postgres(programs):
    with tempfile.TemporaryDirectory(prefix="msa-postgres-") as folder:
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
        server = Postgres(programs, Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
