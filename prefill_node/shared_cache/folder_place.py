"""The shared tier in a folder, with a file for each value. The nodes of one host may share it."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from msa_core.errors import InvalidArgument
from msa_core.runtime.folders import PRIVATE_FILE, make_private_folder, private_opener

# The subfolder of this format. Nothing outside it is touched.
_FORMAT = "kv-1"
_SUFFIX = ".kv"
# KV of a bank that was deleted while no node had this folder goes then, if no sooner.
EXPIRY_SECONDS = 7 * 24 * 3600
# A full folder is cleared down to this share of its limit, so that it is seldom listed.
_AFTER_CLEARING = 0.9
_LOCK_SECONDS = 10.0


class _File(NamedTuple):
    used_at: float
    size: int
    path: Path


class FolderPlace:
    """The values that were used longest ago make room. A file's time of change says when that was."""

    timeout_seconds = 2 * _LOCK_SECONDS

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder / _FORMAT
        self._limit = limit_bytes
        # At least the bytes of all values, so that no node need list them at each write.
        self._tally = self._folder / "bytes"
        self._lock = FileLock(self._folder / "lock", timeout=_LOCK_SECONDS, mode=PRIVATE_FILE)
        try:
            make_private_folder(self._folder)
            with self._lock:
                self._set_tally(self._clear_to(limit_bytes))
        except OSError as error:
            raise InvalidArgument(f"can't keep the shared cache in {folder}: {error.strerror or error}") from None

    async def get(self, names: Sequence[str]) -> list[bytes | None]:
        return await asyncio.to_thread(lambda: list(map(self._read, names)))

    async def put(self, name: str, value: bytes) -> None:
        await asyncio.to_thread(self._write, name, value)

    async def delete(self, names: Collection[str]) -> None:
        await self.delete_where(set(names).__contains__)

    async def delete_where(self, unwanted: Callable[[str], bool]) -> None:
        def delete() -> None:
            make_private_folder(self._folder)
            with self._lock:
                for path in self._folder.glob(f"*{_SUFFIX}"):
                    if unwanted(path.stem.replace("_", ":")):
                        path.unlink(missing_ok=True)

        await asyncio.to_thread(delete)

    async def aclose(self) -> None:
        """It holds nothing open."""

    def _read(self, name: str) -> bytes | None:
        path = self._path(name)
        try:
            os.utime(path)
            return path.read_bytes()
        except FileNotFoundError:
            return None

    def _write(self, name: str, value: bytes) -> None:
        """In place. A value that is cut short is a miss, and is written again."""
        if len(value) > self._limit:
            return
        make_private_folder(self._folder)
        with self._lock:
            total = self._read_tally()
            if total + len(value) > self._limit:
                total = self._clear_to(min(int(self._limit * _AFTER_CLEARING), self._limit - len(value)))
            self._set_tally(total + len(value))
            with open(self._path(name), "wb", opener=private_opener) as file:
                file.write(value)

    def _clear_to(self, most_bytes: int) -> int:
        """Returns the bytes that are left."""
        files = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append(_File(status.st_mtime, status.st_size, path))
        total = sum(file.size for file in files)
        for file in sorted(files):
            if total <= most_bytes and file.used_at > time.time() - EXPIRY_SECONDS:
                break
            file.path.unlink(missing_ok=True)
            total -= file.size
        return total

    def _read_tally(self) -> int:
        """If it is lost, the folder counts as full, and so is listed."""
        try:
            return int(self._tally.read_bytes())
        except (FileNotFoundError, ValueError):
            return self._limit

    def _set_tally(self, total: int) -> None:
        with open(self._tally, "wb", opener=private_opener) as file:
            file.write(b"%d" % total)

    def _path(self, name: str) -> Path:
        return self._folder / (name.replace(":", "_") + _SUFFIX)
