"""Values by name in Valkey or Redis. Whatever goes wrong there is only a miss."""

import asyncio
import contextlib
import logging
import time
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from msa_core.errors import InvalidArgument, Unavailable, Unsupported, describe
from msa_core.kv.keys import digest

log = logging.getLogger(__name__)

# A name goes on with MODEL:BANK:DIGEST. A value is a CRC-32, of its name and its content, and then that content.
_NAMESPACE = b"msa:kv:3:"
EXPIRY_SECONDS = 3600
# A prompt waits this long for an answer, and after a failure the server is left alone for a while.
_TIMEOUT_SECONDS = 0.5
RETRY_SECONDS = 5.0
_DELETION_SECONDS = 2.0
_NAMES_PER_SCAN = 1000
_READ_BYTES = 8 << 20
_QUEUE_BYTES = 256 << 20


class Name(NamedTuple):
    # The UUID of the bank that its value goes with, or nothing.
    bank: str
    digest: bytes


class SharedStore:
    def __init__(self, url: str, model: str) -> None:
        """Only nodes that give the same description of their `model` see each other's values."""
        try:
            from redis import RedisError
            from redis.asyncio import Redis
        except ImportError:
            raise Unsupported("--shared-cache needs the `redis` extra, or `pip install redis`") from None
        try:
            self._server = Redis.from_url(url.replace("valkey", "redis", 1) if url.startswith("valkey") else url)
        except ValueError:
            raise InvalidArgument("--shared-cache takes a URL such as redis://HOST:6379/0") from None
        self.errors = 0
        self._failures = (RedisError, OSError, TimeoutError)
        self._prefix = _NAMESPACE + digest(model.encode()).hex()[:16].encode() + b":"
        self._down_until = 0.0
        self._queue: asyncio.Queue[tuple[bytes, bytes]] = asyncio.Queue()
        self._queued_bytes = 0

    async def get(self, keys: Sequence[Name], size: int) -> list[memoryview]:
        """The values of `size` bytes, up to the first key that has none."""
        found: list[memoryview] = []
        # The first read is small, since most prompts miss.
        while time.monotonic() >= self._down_until and len(found) < len(keys):
            names = list(map(self._name, keys[len(found) : len(found) + (max(1, _READ_BYTES // size) if found else 1)]))
            values: Sequence[object] = [None]
            async with self._tolerating():
                values = await self._server.mget(names)
            for name, value in zip(names, values, strict=False):
                if not isinstance(value, bytes) or len(value) != 4 + size:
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

    async def run(self) -> None:
        async with contextlib.aclosing(self._server):
            while True:
                name, content = await self._queue.get()
                if time.monotonic() >= self._down_until:
                    async with self._tolerating():
                        await self._server.set(name, _checksum(name, content) + content, ex=EXPIRY_SECONDS)
                self._queued_bytes -= len(content)

    async def forget(self, keys: Iterable[Name] | None) -> None:
        """With None, all of this model's."""
        if keys is None:
            await self._forget_where(lambda name: name.startswith(self._prefix))
        elif names := set(map(self._name, keys)):
            self._unqueue(names.__contains__)
            async with self._insisting():
                await self._server.unlink(*names)

    async def forget_banks(self, uuids: Collection[str]) -> None:
        """Whichever model wrote them."""
        banks = {uuid.encode() for uuid in uuids}
        await self._forget_where(lambda name: name.split(b":")[-2] in banks)

    async def _forget_where(self, unwanted: Callable[[bytes], bool]) -> None:
        self._unqueue(unwanted)
        cursor = None
        while cursor != 0:
            async with self._insisting():
                cursor, names = await self._server.scan(cursor or 0, _NAMESPACE + b"*", _NAMES_PER_SCAN)
                if found := [name for name in names if isinstance(name, bytes) and unwanted(name)]:
                    await self._server.unlink(*found)

    def _unqueue(self, unwanted: Callable[[bytes], bool]) -> None:
        for name, content in [self._queue.get_nowait() for _ in range(self._queue.qsize())]:
            if unwanted(name):
                self._queued_bytes -= len(content)
            else:
                self._queue.put_nowait((name, content))

    def _name(self, key: Name) -> bytes:
        return self._prefix + f"{key.bank}:{key.digest.hex()}".encode()

    @contextlib.asynccontextmanager
    async def _insisting(self) -> AsyncIterator[None]:
        """For a deletion, whose failure is an error and not a miss."""
        try:
            async with asyncio.timeout(_DELETION_SECONDS):
                yield
        except self._failures as error:
            raise Unavailable(f"can't clear the shared cache: {describe(error)}") from None

    @contextlib.asynccontextmanager
    async def _tolerating(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                yield
        except self._failures as error:
            if not self._down_until:
                log.warning("going on without the shared cache: %s", describe(error))
            self.errors += 1
            self._down_until = time.monotonic() + RETRY_SECONDS
        else:
            self._down_until = 0.0


def _checksum(name: bytes, content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(name)).to_bytes(4, "little")
