"""Where backups are kept: a folder, or S3-compatible storage. A file's name is relative, with slashes."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Protocol

from msa_core.errors import InvalidArgument, MsaError, NotFound, Unavailable, Unsupported, describe, quoted
from msa_core.rpc.services import Stream
from msa_core.runtime.folders import make_private_folder, writing_whole
from msa_core.transport.frames import FRAME_BYTES

# An object has at most 10,000 parts, so this allows a bank of 1.3 TB.
_PART_BYTES = 128 << 20


class Place(Protocol):
    async def write(self, name: str, pieces: AsyncIterator[bytes]) -> None:
        """The file appears whole, or not at all."""

    def read(self, name: str) -> Stream[bytes]: ...

    async def names(self) -> list[str]:
        """At least those at the top, and one folder down."""

    async def delete(self, name: str) -> None: ...


def place_at(location: str) -> Place:
    if location.startswith("s3://"):
        return _Bucket(location)
    if "://" in location or not location:
        raise InvalidArgument(f"a backup's place is a folder or s3://BUCKET/PREFIX, not {quoted(location)}")
    return _Folder(Path(location).expanduser())


class _Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    async def write(self, name: str, pieces: AsyncIterator[bytes]) -> None:
        path = self._root / name
        try:
            make_private_folder(path.parent)
            with writing_whole(path) as file:
                async for piece in pieces:
                    await asyncio.to_thread(file.write, piece)
        except OSError as error:
            raise Unavailable(f"can't write {path}: {error.strerror}") from None

    async def read(self, name: str) -> Stream[bytes]:
        try:
            with (self._root / name).open("rb") as file:
                while piece := await asyncio.to_thread(file.read, FRAME_BYTES):
                    yield piece
        except OSError as error:
            raise NotFound(f"can't read {self._root / name}: {error.strerror}") from None

    async def names(self) -> list[str]:
        paths = (*self._root.glob("*"), *self._root.glob("*/*"))
        return [path.relative_to(self._root).as_posix() for path in paths if path.is_file()]

    async def delete(self, name: str) -> None:
        path = self._root / name
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It goes with its last file.
            path.parent.rmdir()


class _Bucket:
    """The AWS_* variables give its endpoint, its region and the credentials."""

    def __init__(self, url: str) -> None:
        try:
            from obstore.store import S3Store
        except ImportError:
            raise Unsupported("a backup in S3 needs the `s3` extra, or `pip install obstore`") from None
        self._url = url
        is_plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
        with self._calling():
            # The timeout is for a whole file.
            self._store = S3Store.from_url(url, client_options={"allow_http": is_plain, "timeout": "24h"})

    async def write(self, name: str, pieces: AsyncIterator[bytes]) -> None:
        with self._calling():
            await self._store.put_async(name, pieces, chunk_size=_PART_BYTES, max_concurrency=2)

    async def read(self, name: str) -> Stream[bytes]:
        with self._calling():
            async for piece in (await self._store.get_async(name)).stream(min_chunk_size=FRAME_BYTES):
                yield bytes(piece)

    async def names(self) -> list[str]:
        with self._calling():
            return [entry["path"] for entry in await self._store.list().collect_async()]

    async def delete(self, name: str) -> None:
        with self._calling():
            await self._store.delete_async(name)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except MsaError:
            raise
        except Exception as error:  # The library raises built-in errors too.
            cause = describe(error).partition("Debug source")[0].strip()
            raise Unavailable(f"can't use {self._url}: {cause[:400]}") from None
