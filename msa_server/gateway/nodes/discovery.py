"""Turns what --nodes names into addresses."""

import asyncio
import socket
from collections.abc import Sequence

from msa_core.errors import InvalidArgument, quoted

_SCHEME = "dns://"
_TIMEOUT_SECONDS = 3


class Discovery:
    """HOST:PORT is one node. dns://NAME:PORT is a node at each of the name's addresses, as of a headless Service."""

    def __init__(self, targets: Sequence[str]) -> None:
        self.fixed = [target for target in targets if not target.startswith(_SCHEME)]
        self._resolved: dict[tuple[str, int], list[str]] = {}
        for target in (target for target in targets if target.startswith(_SCHEME)):
            name, _, port = target.removeprefix(_SCHEME).lstrip("/").rpartition(":")
            if not name or not port.isdecimal() or not 0 < int(port) < 65536:
                raise InvalidArgument(f"{quoted(target)} isn't dns://NAME:PORT")
            self._resolved[name, int(port)] = []

    async def addresses(self) -> list[str]:
        await asyncio.gather(*(self._resolve(*target) for target in self._resolved))
        return [*self.fixed, *(address for found in self._resolved.values() for address in found)]

    async def _resolve(self, name: str, port: int) -> None:
        """A failure keeps the last answer. Nodes that have truly gone fail their probes."""
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                records = await asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return
        # A node with addresses of both kinds mustn't count twice.
        four = [f"{record[4][0]}:{port}" for record in records if record[0] == socket.AF_INET]
        self._resolved[name, port] = sorted(set(four or (f"[{record[4][0]}]:{port}" for record in records)))
