"""The `shared` transport for host memory: the receiver maps the sender's slab, and copies from it.

It opens the slab through /proc, which Linux allows only to the sender's own user. Mapping costs as much as copying, so
a slab stays mapped while its sender has it. Within a second of the sender's death its memory is gone.
"""

import asyncio
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

from msa_core.proto import node
from msa_core.transport.interface import Landing, Unreadable
from msa_core.transport.rows import land

_CHECK_SECONDS = 0.5


class SharedMemory:
    def __init__(self) -> None:
        # By their files' names.
        self._mapped: dict[str, memoryview] = {}

    async def read(self, address: str, landings: Sequence[Landing]) -> None:
        slabs = [self._slab(landing.piece.file) for landing in landings]

        def copy() -> None:
            for (piece, rows), slab in zip(landings, slabs, strict=True):
                rows.write(slab[piece.place.offset : piece.place.offset + piece.place.size])

        await land(copy, [landing.rows for landing in landings])

    def _slab(self, file: node.SharedFile) -> memoryview:
        if file.name not in self._mapped:
            path = Path(f"/proc/{file.pid}/fd/{file.descriptor}")
            self._mapped[file.name] = memoryview(_map(path, file.name))
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check, path, file.name)
        return self._mapped[file.name]

    def _check(self, path: Path, name: str) -> None:
        if _leads_to(path, name):
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check, path, name)
        else:
            del self._mapped[name]


def _map(path: Path, name: str) -> mmap.mmap:
    try:
        # O_PATH only names the file. If the sender is on another host, this path could be anything, even a device.
        named = os.open(path, os.O_PATH)
        try:
            own_path = Path(f"/proc/self/fd/{named}")
            if not _leads_to(own_path, name):
                raise Unreadable("it isn't a process of this host")
            with own_path.open("rb", buffering=0) as opened:
                return mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ)
        finally:
            os.close(named)
    except OSError as error:
        raise Unreadable(f"it isn't a process of this user on this host ({error.strerror})") from None


def _leads_to(path: Path, name: str) -> bool:
    try:
        return str(path.readlink()) == f"/memfd:{name} (deleted)"
    except OSError:
        return False
