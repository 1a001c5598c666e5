"""The shared tier in Valkey or Redis."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Sequence

from msa_core.errors import InvalidArgument, Unsupported, describe

_NAMESPACE = "msa:kv:4:"
EXPIRY_SECONDS = 3600
_TIMEOUT_SECONDS = 0.5
_CALL_SECONDS = 5.0
_NAMES_PER_SCAN = 1000


class RedisPlace:
    def __init__(self, url: str) -> None:
        try:
            from redis import RedisError
            from redis.asyncio import Redis
        except ImportError:
            raise Unsupported("--shared-cache needs the `redis` extra, or `pip install redis`") from None
        try:
            self._server = Redis.from_url(url.replace("valkey", "redis", 1) if url.startswith("valkey") else url)
        except ValueError:
            raise InvalidArgument("--shared-cache takes a folder, or a URL such as redis://HOST:6379/0") from None
        self.timeout_seconds = _TIMEOUT_SECONDS
        self._error = RedisError

    async def get(self, names: Sequence[str]) -> list[bytes | None]:
        async with self._calling():
            values = await self._server.mget([_NAMESPACE + name for name in names])
        return [value if isinstance(value, bytes) else None for value in values]

    async def put(self, name: str, value: bytes) -> None:
        async with self._calling():
            await self._server.set(_NAMESPACE + name, value, ex=EXPIRY_SECONDS)

    async def delete(self, names: Collection[str]) -> None:
        if names:
            async with self._calling():
                await self._server.unlink(*(_NAMESPACE + name for name in names))

    async def delete_where(self, unwanted: Callable[[str], bool]) -> None:
        cursor = None
        while cursor != 0:
            async with self._calling():
                cursor, keys = await self._server.scan(cursor or 0, f"{_NAMESPACE}*", _NAMES_PER_SCAN)
            names = [key.decode(errors="replace").removeprefix(_NAMESPACE) for key in keys if isinstance(key, bytes)]
            await self.delete(list(filter(unwanted, names)))

    async def aclose(self) -> None:
        await self._server.aclose()

    @contextlib.asynccontextmanager
    async def _calling(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                yield
        except self._error as error:
            raise OSError(describe(error)) from None
