"""A segment's file, and what is known of its soundness.

A small one is checked whole when it is opened, and read through its mapping. A large one has a sidecar, and may
be opened on its word: then each passage is checked as it is read, and the whole later, in the background.
"""

import contextlib
import io
import math
import os
import time
import zlib
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy
import torch
from torch import Tensor

from memory_node.search.keys import Keys
from memory_node.search.terms import Postings
from memory_node.storage.segment import Segment, map_segment, read_outline, verify_segment, write_segment
from memory_node.storage.sidecar import Sidecar, vouches_for
from msa_core.errors import Corrupt

SIDECAR_BYTES = 4 << 20
SIDECAR_SUFFIX = ".keys"
# Linux cuts a longer request short.
_READ_AHEAD_BYTES = 1 << 20


class Rows(NamedTuple):
    """One passage's keys or K/V at one layer."""

    name: Literal["keys", "kv"]
    layer: int
    # Among the segment's passages, and among its chunks.
    place: int
    chunks: slice


class Stored:
    def __init__(self, path: Path, verified: bool) -> None:
        stat = path.stat()
        self.path = path
        self.segment = map_segment(path)
        self.postings = _postings_of(self.segment)
        self.size = stat.st_size
        # When the checksum last held, and the file's modification time then.
        self._verified = (time.monotonic() if verified else -math.inf, stat.st_mtime_ns)
        self._opened = time.monotonic()
        self._sidecar = path.with_suffix(SIDECAR_SUFFIX)
        self._offsets: dict[str, int] = {}
        self._checksums: numpy.ndarray | None = None

    @classmethod
    def create(cls, folder: Path, segment: Segment) -> Self:
        return cls(write_segment(folder, segment), verified=True)

    @classmethod
    def open(cls, path: Path, lazily: bool = False) -> Self:
        if lazily and (sidecar := path.with_suffix(SIDECAR_SUFFIX)).exists():
            with contextlib.suppress(Corrupt):
                if vouches_for(sidecar, read_outline(path).checksum):
                    return cls(path, verified=False)
        verify_segment(path)
        return cls(path, verified=True)

    def keys(self, rounded: bool) -> Keys | None:
        """For the key table. This reads the sidecar, or writes it."""
        if self.segment.keys is None or not rounded:
            return None if self.segment.keys is None else Keys.full(self.segment.keys)
        if self.size < SIDECAR_BYTES and self._verified[0] > -math.inf:
            return Keys.rounded(self.segment.keys)
        outline, self._offsets = read_outline(self.path)
        if not (sidecar := Sidecar.read(self._sidecar, self.segment, outline)):
            self.verify(math.inf)
            sidecar = Sidecar.of(map_segment(self.path))  # A mapping of its own, which doesn't stay resident.
            sidecar.write(self._sidecar, outline)
        self._checksums = sidecar.checksums
        return sidecar.keys

    def prefetch(self, rows: Rows) -> None:
        """So that the disk can fetch many at once, where `read` would wait for one after another."""
        if self._checksums is not None:
            _read_ahead(self.path, *self._extent(rows))

    def prefetch_sidecar(self) -> None:
        for offset in range(0, self.size // 4, _READ_AHEAD_BYTES) if self.size >= SIDECAR_BYTES else ():
            _read_ahead(self._sidecar, offset, _READ_AHEAD_BYTES)

    def read(self, rows: Rows) -> Tensor:
        tensor: Tensor = getattr(self.segment, rows.name)
        if self._checksums is None:
            return tensor[rows.layer, rows.chunks]
        offset, size = self._extent(rows)
        data = bytearray(size)
        with contextlib.suppress(OSError), io.FileIO(self.path) as file:
            os.preadv(file.fileno(), [data], offset)
        if zlib.crc32(data) != self._checksums[int(rows.name == "kv"), rows.layer, rows.place]:
            raise self._damaged(f"{self.path} fails a passage's checksum")
        return torch.frombuffer(data, dtype=tensor.dtype).view(-1, *tensor.shape[2:])

    def verify(self, within: float = 0.0) -> bool:
        """Raises if the file is damaged. False if it wasn't read, being untouched and checked `within` seconds."""
        try:
            modified = self.path.stat().st_mtime_ns
            if modified == self._verified[1] and time.monotonic() - self._verified[0] < within:
                return False
            verify_segment(self.path)
        except OSError as error:
            raise self._damaged(f"can't read {self.path}: {error.strerror}") from None
        except Corrupt as error:
            raise self._damaged(str(error)) from None
        self._verified = (time.monotonic(), modified)
        return True

    def scrub(self, period: float) -> bool:
        """As `verify`. Those that were opened unread get their first turn spread over the period, not all at once."""
        turn = self._opened + period * zlib.crc32(self.path.name.encode()) / 2**32
        return (self._verified[0] > -math.inf or time.monotonic() >= turn) and self.verify(period)

    def delete(self) -> None:
        self._sidecar.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    def _extent(self, rows: Rows) -> tuple[int, int]:
        """Their offset in the file, and their size."""
        tensor: Tensor = getattr(self.segment, rows.name)
        each = math.prod(tensor.shape[2:]) * tensor.itemsize
        start, stop = rows.chunks.start, rows.chunks.stop
        return self._offsets[rows.name] + (rows.layer * tensor.shape[1] + start) * each, (stop - start) * each

    def _damaged(self, cause: str) -> Corrupt:
        """Without its sidecar, it is checked whole when it is next opened."""
        with contextlib.suppress(OSError):
            self._sidecar.unlink()
        return Corrupt(cause)


def _postings_of(segment: Segment) -> Postings | None:
    if segment.terms is None or segment.lengths is None:
        return None
    return Postings(segment.terms.numpy(), segment.lengths.numpy())


def _read_ahead(path: Path, offset: int, size: int) -> None:
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError), io.FileIO(path) as file:
            os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)
