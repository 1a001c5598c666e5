"""Where state lives on disk, and who may read it: only its owner."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from platformdirs import user_cache_path, user_data_path

PRIVATE_FILE = 0o600
_PRIVATE_FOLDER = 0o700
_OTHERS = 0o077
_LEAST_FREE_BYTES = 64 << 20


def cache_folder() -> Path:
    """Only for what can be made again."""
    return Path(os.environ.get("MSA_CACHE_DIR") or user_cache_path("msa-server"))


def data_home() -> Path:
    return user_data_path("msa-server")


def make_private_folder(folder: Path) -> None:
    """With any parents that are missing. Those that exist stay as they are."""
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(_PRIVATE_FOLDER, exist_ok=True)


def private_opener(path: str, flags: int) -> int:
    """For `open`: a file that it creates is private from the start."""
    return os.open(path, flags, PRIVATE_FILE)


def write_private(path: Path, text: str) -> None:
    with open(path, "w", encoding="utf-8", opener=private_opener) as file:
        file.write(text)


@contextlib.contextmanager
def writing_whole(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole and synced, or not at all. Only its owner can read it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with open(draft, "wb", opener=private_opener) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def close_to_others(*paths: Path) -> None:
    """One that is missing, or that another user owns, is passed over."""
    for path in paths:
        with contextlib.suppress(OSError):
            if (mode := path.stat().st_mode) & _OTHERS:
                path.chmod(mode & ~_OTHERS)


def lack_of_space(folder: Path) -> str:
    """Empty unless the folder's disk is full, or so nearly that the next write may fail."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError as error:
        return f"can't use {folder}: {error.strerror}"
    if usage.free > min(_LEAST_FREE_BYTES, usage.total // 50):
        return ""
    return f"the disk of {folder} is full: {usage.free >> 20} MiB are free"
