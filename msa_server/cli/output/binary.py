"""Binary files that commands write and read. `-` is the standard stream."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from msa_core.errors import InvalidArgument, NotFound
from msa_core.runtime.folders import PRIVATE_FILE, writing_whole
from msa_server.files.opening import STDIN


@contextlib.contextmanager
def writing(path: Path, force: bool) -> Iterator[IO[bytes]]:
    """The file appears whole and synced, or not at all. Only its owner can read it."""
    if path == STDIN:
        with contextlib.suppress(OSError):  # A shell may have made a file of it.
            if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
                os.fchmod(sys.stdout.fileno(), PRIVATE_FILE)
        yield sys.stdout.buffer
        return
    if path.exists() and not (force and path.is_file()):
        raise InvalidArgument(f"{path} exists; --force overwrites it" if path.is_file() else f"{path} isn't a file")
    try:
        with writing_whole(path) as file:
            yield file
    except OSError as error:
        raise InvalidArgument(f"can't write {path}: {error.strerror}") from None


def reading(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    try:
        return contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb")
    except OSError as error:
        raise NotFound(f"can't read {path}: {error.strerror}") from None
