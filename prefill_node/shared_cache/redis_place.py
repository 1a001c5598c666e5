"""The shared tier in Valkey or Redis: one server, or a cluster."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import Any

from msa_core.errors import InvalidArgument, Unsupported, describe

_NAMESPACE = "msa:kv:4:"
EXPIRY_SECONDS = 3600
_TIMEOUT_SECONDS = 0.5
_CALL_SECONDS = 5.0
_NAMES_PER_SCAN = 1000


class RedisPlace:
    def __init__(self, url: str) -> None:
        try:
            from redis.asyncio import Redis
            from redis.exceptions import RedisClusterException, RedisError
        except ImportError:
            raise Unsupported("--shared-cache needs the `redis` extra, or `pip install redis`") from None
        self._url = url.replace("valkey", "redis", 1) if url.startswith("valkey") else url
        try:
            self._server: Any = Redis.from_url(self._url)
        except ValueError:
            raise InvalidArgument("--shared-cache takes a folder, or a URL such as redis://HOST:6379/0") from None
        self.timeout_seconds = _TIMEOUT_SECONDS
        self._errors = (RedisError, RedisClusterException)
        # None until the server has been asked.
        self._is_cluster: bool | None = None
        self._asking = asyncio.Lock()

    async def get(self, names: Sequence[str]) -> list[bytes | None]:
        async with self._calling():
            get_many = self._server.mget_nonatomic if self._is_cluster else self._server.mget
            values = await get_many([_NAMESPACE + name for name in names])
        return [value if isinstance(value, bytes) else None for value in values]

    async def put(self, name: str, value: bytes) -> None:
        async with self._calling():
            await self._server.set(_NAMESPACE + name, value, ex=EXPIRY_SECONDS)

    async def delete(self, names: Collection[str]) -> None:
        if names:
            async with self._calling():
                await self._server.unlink(*(_NAMESPACE + name for name in names))

    async def delete_where(self, unwanted: Callable[[str], bool]) -> None:
        async with self._calling():
            keys = self._server.scan_iter(f"{_NAMESPACE}*", _NAMES_PER_SCAN)
        has_more = True
        while has_more:
            async with self._calling():
                found = [key for _ in range(_NAMES_PER_SCAN) if (key := await anext(keys, None))]
            names = (key.decode(errors="replace").removeprefix(_NAMESPACE) for key in found)
            await self.delete(list(filter(unwanted, names)))
            has_more = len(found) == _NAMES_PER_SCAN

    async def aclose(self) -> None:
        await self._server.aclose()

    @contextlib.asynccontextmanager
    async def _calling(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                if self._is_cluster is None:
                    await self._meet()
                yield
        except self._errors as error:
            raise OSError(describe(error)) from None

    async def _meet(self) -> None:
        """A cluster needs a client that sends each key to the node that has it."""
        from redis.asyncio import RedisCluster
        from redis.exceptions import ResponseError

        async with self._asking:
            if self._is_cluster is not None:
                return
            try:
                await self._server.execute_command("CLUSTER SLOTS")
            except ResponseError:
                self._is_cluster = False
                return
            single, self._server, self._is_cluster = self._server, RedisCluster.from_url(self._url), True
            await single.aclose()
