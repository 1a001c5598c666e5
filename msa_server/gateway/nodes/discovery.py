"""Turns what --nodes names into addresses."""

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future

from msa_core.errors import InvalidArgument, quoted

_SCHEME = "dns://"
# A lookup that takes longer goes on by itself, and its answer is used later.
_PATIENCE_SECONDS = 0.5
# A headless Service without pods has no name. For this long, that may as well be a fault of the resolver.
_NAMELESS_SECONDS = 120


class Discovery:
    """HOST:PORT is one node. dns://NAME:PORT is a node at each of the name's addresses, as of a headless Service."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._targets: dict[str, _Name | None] = {}
        self.add(targets)

    @staticmethod
    def require_targets(targets: Iterable[str]) -> None:
        for target in targets:
            _split(target)

    def add(self, targets: Iterable[str]) -> None:
        for target in targets:
            if target not in self._targets:
                self._targets[target] = _Name(*_split(target)) if target.startswith(_SCHEME) else None

    def remove(self, targets: Iterable[str]) -> None:
        for target in targets:
            self._targets.pop(target, None)

    async def addresses(self) -> list[str]:
        await asyncio.gather(*(name.refresh() for name in self._targets.values() if name))
        return [address for target, name in self._targets.items() for address in (name.found if name else [target])]


class _Name:
    """It has at most one lookup under way, on a thread that nothing else needs."""

    def __init__(self, name: str, port: int) -> None:
        self.found: list[str] = []
        self._name = name
        self._port = port
        self._lookup: Future[None] | None = None
        self._found_at = time.monotonic()

    async def refresh(self) -> None:
        if self._lookup and not self._lookup.done():
            return
        self._lookup = lookup = Future[None]()
        threading.Thread(target=self._look_up, args=(lookup,), name="msa-dns", daemon=True).start()
        await asyncio.wait([asyncio.wrap_future(lookup)], timeout=_PATIENCE_SECONDS)

    def _look_up(self, done: Future[None]) -> None:
        """A failure keeps the last answer. Nodes that have truly gone fail their probes."""
        with contextlib.suppress(OSError, UnicodeError):
            self.found = self._resolve()
        done.set_result(None)

    def _resolve(self) -> list[str]:
        try:
            records = socket.getaddrinfo(self._name, self._port, type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            if error.errno == socket.EAI_NONAME and time.monotonic() - self._found_at > _NAMELESS_SECONDS:
                return []
            raise
        self._found_at = time.monotonic()
        # A node with addresses of both kinds mustn't count twice.
        four = [f"{record[4][0]}:{self._port}" for record in records if record[0] == socket.AF_INET]
        return sorted(set(four or (f"[{record[4][0]}]:{self._port}" for record in records)))


def _split(target: str) -> tuple[str, int]:
    name, _, port = target.removeprefix(_SCHEME).lstrip("/").rpartition(":")
    if not name or not port.isdecimal() or not 0 < int(port) < 65536:
        raise InvalidArgument(f"{quoted(target)} isn't {'dns://NAME' if target.startswith(_SCHEME) else 'HOST'}:PORT")
    return name, int(port)
