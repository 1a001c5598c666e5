"""Binary files that commands write and read. `-` is the standard stream."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from msa_core.errors import InvalidArgument, NotFound
from msa_core.runtime.folders import PRIVATE_FILE, private_opener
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
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with open(draft, "wb", opener=private_opener) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InvalidArgument(f"can't write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def reading(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    try:
        return contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb")
    except OSError as error:
        raise NotFound(f"can't read {path}: {error.strerror}") from None
