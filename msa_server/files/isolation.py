"""Reads a file in another process, so that a parser that hangs, crashes or fills the memory costs only that file."""

import contextlib
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import Pipe
from multiprocessing.reduction import sendfds
from typing import NamedTuple

import psutil

from msa_core.errors import InvalidArgument, MsaError
from msa_server.files.notes import Notes
from msa_server.files.opening import File
from msa_server.files.readers import Item
from msa_server.files.reading import Reading
from msa_server.limits import UNPACKED_RATIO

MEMORY_BYTES = 4 << 30
# A small file may not take it all: only so much, and so many times its own size.
_BASE_MEMORY_BYTES = 300 << 20
_MEMORY_RATIO = 2000
_WATCH_SECONDS = 0.02
# How long a parser may go without giving a page, a row or a message.
PATIENCE_SECONDS = 45.0
_PATIENCE_SECONDS_PER_MB = 4.0
# Starting the process takes most of a second, so it waits this long for another file.
_IDLE_SECONDS = 10.0


class Job(NamedTuple):
    name: str
    kind: str
    reading: Reading
    patience_seconds: float


class Report(NamedTuple):
    """One without items shows that the parser is making progress. A file's last has its notes."""

    items: list[Item]
    notes: Notes | None = None
    failure: MsaError | None = None
    # Memory that the reader takes whatever the file's size.
    room_bytes: int = 0


class Parser:
    """One process of `parsers.py`."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._files, their_files = socket.socketpair()
        with theirs, their_files:
            descriptors = [theirs.fileno(), their_files.fileno()]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "msa_server.files.parsers", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # The parsers' own warnings may quote the file.
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
            )

    def reports(self, file: File, patience_seconds: float = PATIENCE_SECONDS) -> Iterator[Report]:
        patience_seconds += _PATIENCE_SECONDS_PER_MB * file.size() / 1e6
        allowance = _memory_allowance(file)
        try:
            self._connection.send(Job(file.name, file.kind, file.reading, patience_seconds))
            sendfds(self._files, [file.data.fileno()])
            # The first report comes before any parsing.
            yield self._next_report(file, patience_seconds, lambda: False)
            ceiling = usual_ceiling = self._memory() + allowance
            while True:
                report = self._next_report(file, patience_seconds, partial(self._exceeds, ceiling))
                ceiling = max(ceiling, usual_ceiling + report.room_bytes)
                yield report
        except (EOFError, OSError, psutil.Error):
            raise InvalidArgument(f"can't read {file.name}: its parser crashed, or ran out of memory") from None

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()
        self._files.close()

    def _next_report(self, file: File, patience_seconds: float, is_too_large: Callable[[], bool]) -> Report:
        give_up = time.monotonic() + patience_seconds
        while not self._connection.poll(_WATCH_SECONDS):
            if is_too_large():
                raise InvalidArgument(
                    f"gave up on {file.name}: it takes far more memory than a file of its size should"
                )
            if time.monotonic() > give_up:
                raise InvalidArgument(
                    f"gave up on {file.name}: its parser made no progress in {patience_seconds:.0f} s"
                )
        report: Report = self._connection.recv()
        return report

    def _exceeds(self, ceiling: int) -> bool:
        return self._memory() > ceiling

    def _memory(self) -> int:
        return int(psutil.Process(self.process.pid).memory_info().rss)


def _memory_allowance(file: File) -> int:
    received = file.packed or file.size()
    is_bomb_like = file.size() > UNPACKED_RATIO * received
    return _BASE_MEMORY_BYTES + (0 if is_bomb_like else _MEMORY_RATIO * received)


# Parsers that wait for a file, each with the timer that will end it. Whoever pops one owns it.
_idle: dict[Parser, threading.Timer] = {}


def read_isolated(file: File) -> Iterator[Item]:
    parser = _take_idle() or Parser()
    try:
        for report in parser.reports(file):
            if report.notes is not None:
                break
            yield from report.items
    except BaseException:
        parser.close()
        raise
    # Before the last items, since the caller may be in no hurry to take them.
    _keep_idle(parser)
    assert report.notes is not None
    file.notes.add(report.notes)
    yield from report.items
    if report.failure:
        raise report.failure


def _take_idle() -> Parser | None:
    with contextlib.suppress(KeyError):
        while True:
            parser, timer = _idle.popitem()
            timer.cancel()
            if parser.process.poll() is None:
                return parser
            parser.close()
    return None


def _keep_idle(parser: Parser) -> None:
    def end() -> None:
        if _idle.pop(parser, None):
            parser.close()

    timer = threading.Timer(_IDLE_SECONDS, end)
    timer.daemon = True
    _idle[parser] = timer
    timer.start()
