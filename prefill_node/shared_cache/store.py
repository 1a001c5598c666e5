"""The shared tier's values, checked and written in the background. Whatever goes wrong with them is only a miss."""

import asyncio
import contextlib
import logging
import re
import time
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msa_core.errors import Unavailable, describe
from msa_core.kv.keys import digest
from msa_core.settings import NodeSettings
from prefill_node.shared_cache.folder_place import FolderPlace
from prefill_node.shared_cache.place import Place
from prefill_node.shared_cache.redis_place import RedisPlace

log = logging.getLogger(__name__)

# After a failure the place is left alone for so long.
RETRY_SECONDS = 5.0
_READ_BYTES = 8 << 20
_QUEUE_BYTES = 256 << 20


class Name(NamedTuple):
    # The UUID of the bank that its value goes with, or nothing.
    bank: str
    digest: bytes


def open_place(settings: NodeSettings) -> Place:
    location = settings.shared_cache or ""
    # HOST:PORT is more likely a URL that lacks its scheme than a folder.
    if re.match(r"(?!file:)(\w+://|[\w.-]+:\d+(/\d*)?$)", location):
        return RedisPlace(location)
    return FolderPlace(Path(location.removeprefix("file://")).expanduser(), int(settings.shared_cache_gb * 1e9))


class SharedStore:
    """A name is MODEL:BANK:DIGEST. A value is a CRC-32, of its name and its content, and then that content."""

    def __init__(self, place: Place, model: str) -> None:
        """Only nodes that give the same description of their `model` see each other's values."""
        self.errors = 0
        self._place = place
        self._prefix = digest(model.encode()).hex()[:16] + ":"
        self._down_until = 0.0
        self._queue: asyncio.Queue[tuple[str, bytes]] = asyncio.Queue()
        self._queued_bytes = 0
        # So that a value that is being written can't outlive its deletion.
        self._writing = asyncio.Lock()

    async def get(self, keys: Sequence[Name], size: int) -> list[memoryview]:
        """The values of `size` bytes, up to the first key that has none."""
        found: list[memoryview] = []
        # The first read is small, since most prompts miss.
        while time.monotonic() >= self._down_until and len(found) < len(keys):
            names = list(map(self._name, keys[len(found) : len(found) + (max(1, _READ_BYTES // size) if found else 1)]))
            values: Sequence[bytes | None] = [None]
            async with self._tolerating():
                values = await self._place.get(names)
            for name, value in zip(names, values, strict=False):
                if value is None or len(value) != 4 + size:
                    return found
                content = memoryview(bytearray(memoryview(value)[4:]))
                if value[:4] != _checksum(name, content):
                    self.errors += 1
                    return found
                found.append(content)
        return found

    def has_room(self) -> bool:
        return time.monotonic() >= self._down_until and self._queued_bytes < _QUEUE_BYTES

    def put(self, key: Name, content: bytes) -> None:
        """It is written later."""
        self._queued_bytes += len(content)
        self._queue.put_nowait((self._name(key), content))

    async def written(self) -> None:
        await self._queue.join()

    async def run(self) -> None:
        async with contextlib.aclosing(self._place):
            while True:
                name, content = await self._queue.get()
                if time.monotonic() >= self._down_until:
                    async with self._writing, self._tolerating():
                        await self._place.put(name, _checksum(name, content) + content)
                self._dequeued(content)

    async def forget(self, keys: Iterable[Name] | None) -> None:
        """With None, all of this model's."""
        if keys is None:
            await self._forget_where(lambda name: name.startswith(self._prefix))
        elif names := set(map(self._name, keys)):
            await self._unqueue(names.__contains__)
            with _insisting():
                await self._place.delete(names)

    async def forget_banks(self, uuids: Collection[str]) -> None:
        """Whichever model wrote them."""
        await self._forget_where(lambda name: any(f":{uuid}:" in name for uuid in uuids))

    async def _forget_where(self, unwanted: Callable[[str], bool]) -> None:
        await self._unqueue(unwanted)
        with _insisting():
            await self._place.delete_where(unwanted)

    async def _unqueue(self, unwanted: Callable[[str], bool]) -> None:
        for name, content in [self._queue.get_nowait() for _ in range(self._queue.qsize())]:
            if not unwanted(name):
                self._queued_bytes += len(content)
                self._queue.put_nowait((name, content))
            self._dequeued(content)
        async with self._writing:
            return

    def _dequeued(self, content: bytes) -> None:
        self._queued_bytes -= len(content)
        self._queue.task_done()

    def _name(self, key: Name) -> str:
        return f"{self._prefix}{key.bank}:{key.digest.hex()}"

    @contextlib.asynccontextmanager
    async def _tolerating(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._place.timeout_seconds):
                yield
        except OSError as error:
            if not self._down_until:
                log.warning("going on without the shared cache: %s", describe(error))
            self.errors += 1
            self._down_until = time.monotonic() + RETRY_SECONDS
        else:
            self._down_until = 0.0


@contextlib.contextmanager
def _insisting() -> Iterator[None]:
    """For a deletion, whose failure is an error and not a miss."""
    try:
        yield
    except OSError as error:
        raise Unavailable(f"can't clear the shared cache: {describe(error)}") from None


def _checksum(name: str, content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(4, "little")
