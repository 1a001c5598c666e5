"""The connections between a node's first rank and each other: commands go one way, and reports the other."""

import hmac
import socket
from collections.abc import Callable, Iterator
from typing import Any

from msa_core.distributed.commands import line_of, read_line
from msa_core.distributed.meeting import Meeting
from msa_core.errors import Unavailable
from msa_core.rpc.server import listen

_POLL_SECONDS = 0.2
_GREETING_SECONDS = 5
_GREETING_BYTES = 64
# A host that has vanished is noticed after about four times this.
_KEEPALIVE_SECONDS = 5


class Line:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
        self.write = connection.sendall
        self._connection = connection
        self._file = connection.makefile("rb")

    def say(self, *words: object) -> None:
        self.write(line_of(words))

    def hear(self) -> Iterator[list[Any]]:
        """Until the other end has gone."""
        try:
            while (line := self._file.readline()).endswith(b"\n"):
                yield read_line(line)
        except OSError:
            return

    def hang_up(self, *last_words: object) -> None:
        """Never waits."""
        try:
            self._connection.send(line_of(last_words), socket.MSG_DONTWAIT)
            self._connection.shutdown(socket.SHUT_RDWR)
        except OSError:
            return


def answer_all(meeting: Meeting, check: Callable[[list[int]], None]) -> list[Line]:
    """On the first rank: a line to each other, in order. `check` gets the missing ranks, and may give up on them."""
    lines: dict[int, Line] = {}
    with listen(meeting.host, 0) as listener:
        greetings = {_greeting(meeting, rank, 0): rank for rank in range(1, meeting.size)}
        meeting.store.set("line", f"{meeting.host} {listener.getsockname()[1]}")
        listener.settimeout(_POLL_SECONDS)
        while missing := [rank for rank in greetings.values() if rank not in lines]:
            check(missing)
            try:
                connection, _ = listener.accept()
                rank = greetings.get(_read_greeting(connection))
            except OSError:
                continue
            if rank in missing:
                connection.sendall(_greeting(meeting, 0, rank))
                lines[rank] = Line(connection)
            else:
                connection.close()
    return [lines[rank] for rank in sorted(lines)]


def call_first(meeting: Meeting) -> Line:
    host, port = meeting.store.get("line").decode().split()
    connection = socket.create_connection((host, int(port)))
    connection.sendall(_greeting(meeting, meeting.rank, 0))
    if not hmac.compare_digest(_read_greeting(connection, None), _greeting(meeting, 0, meeting.rank)):
        raise Unavailable(
            f"rank 0 has refused rank {meeting.rank}: each needs its own RANK, and the same --node-secret or TLS key"
        )
    return Line(connection)


def _greeting(meeting: Meeting, sender: int, receiver: int) -> bytes:
    return meeting.proof(f"line: {sender} to {receiver}").hex().encode()


def _read_greeting(connection: socket.socket, seconds: float | None = _GREETING_SECONDS) -> bytes:
    connection.settimeout(seconds)
    with connection.makefile("rb", buffering=_GREETING_BYTES) as file:
        return file.read(_GREETING_BYTES)
