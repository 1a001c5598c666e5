"""Short digests of files and of text."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

from msa_core.runtime.folders import cache_folder, make_private_folder, write_private


def digest_of(files: Iterable[Path]) -> str:
    return digest_of_text(map(_file_digest, files))


def digest_of_text(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _file_digest(path: Path) -> str:
    """The file's SHA-256, remembered so that gigabytes of weights are read once, not at every start."""
    stat = path.stat()
    key = f"{path.resolve()}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
    memo = cache_folder() / "digests" / digest_of_text([ascii(key)])
    with contextlib.suppress(OSError):
        if len(known := memo.read_text()) == 64:
            return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with contextlib.suppress(OSError):  # A read-only home only costs time.
        make_private_folder(memo.parent)
        write_private(memo, digest)
    return digest
