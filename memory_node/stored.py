"""A segment's file, and what is known of its soundness."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from memory_node.segment import Segment, map_segment, verify_segment, write_segment
from msa_core.errors import Corrupt


@dataclass(eq=False)
class Stored:
    path: Path
    segment: Segment
    size: int
    # When the checksum last held, and the file's modification time then.
    _verified: tuple[float, int]

    @classmethod
    def create(cls, folder: Path, segment: Segment) -> Self:
        return cls._map(write_segment(folder, segment))

    @classmethod
    def open(cls, path: Path) -> Self:
        verify_segment(path)
        return cls._map(path)

    @classmethod
    def _map(cls, path: Path) -> Self:
        stat = path.stat()
        return cls(path, map_segment(path), stat.st_size, (time.monotonic(), stat.st_mtime_ns))

    def verify(self, within: float = 0.0) -> bool:
        """Raises if the file is damaged. False if it wasn't read, being untouched and checked `within` seconds."""
        try:
            modified = self.path.stat().st_mtime_ns
            if modified == self._verified[1] and time.monotonic() - self._verified[0] < within:
                return False
            verify_segment(self.path)
        except OSError as error:
            raise Corrupt(f"can't read {self.path}: {error.strerror}") from None
        self._verified = (time.monotonic(), modified)
        return True
