"""A segment's file, and what is known of its soundness.

A small one is checked whole when it is opened, and read through its mapping. A large one has a sidecar, and may
be opened on its word: then each passage is checked as it is read, and the whole later, in the background.
"""

import contextlib
import math
import os
import time
import zlib
from pathlib import Path
from typing import Literal, Self

import numpy
import torch
from torch import Tensor

from memory_node.keys import Keys
from memory_node.segment import Segment, map_segment, read_outline, verify_segment, write_segment
from memory_node.sidecar import Sidecar, vouches_for
from msa_core.errors import Corrupt

SIDECAR_BYTES = 4 << 20
SIDECAR_SUFFIX = ".keys"


class Stored:
    def __init__(self, path: Path, verified: bool) -> None:
        stat = path.stat()
        self.path = path
        self.segment = map_segment(path)
        self.size = stat.st_size
        # When the checksum last held, and the file's modification time then.
        self._verified = (time.monotonic() if verified else -math.inf, stat.st_mtime_ns)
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

    def read(self, name: Literal["keys", "kv"], layer: int, place: int, start: int, chunks: int) -> Tensor:
        """One layer of the passage at `place` among the additions, whose chunks begin at `start`."""
        tensor: Tensor = getattr(self.segment, name)
        if self._checksums is None:
            return tensor[layer, start : start + chunks]
        row = tensor.stride(1) * tensor.itemsize
        data = bytearray(chunks * row)
        with contextlib.suppress(OSError), self.path.open("rb", buffering=0) as file:
            os.preadv(file.fileno(), [data], self._offsets[name] + (layer * tensor.shape[1] + start) * row)
        if zlib.crc32(data) != self._checksums[int(name == "kv"), layer, place]:
            raise self._damaged(f"{self.path} fails a passage's checksum")
        return torch.frombuffer(data, dtype=tensor.dtype).view(chunks, *tensor.shape[2:])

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

    def delete(self) -> None:
        self._sidecar.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    def _damaged(self, cause: str) -> Corrupt:
        """Without its sidecar, it is checked whole when it is next opened."""
        with contextlib.suppress(OSError):
            self._sidecar.unlink()
        return Corrupt(cause)
