"""Passages on their way into a tile, and the rows in which tiles record when each is visible."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy
import torch
from torch import Tensor

from memory_node.search.changes import Addition
from memory_node.search.keys import Keys

NEVER = 2**63 - 1
# A tile is copied without its removed passages once they are this share of it.
_DEAD_SHARE = 1 / 16


@dataclass(frozen=True)
class Passages:
    keys: Keys
    # [3, passages]: each one's number, and the versions at which it was added and removed.
    rows: Tensor
    # Each one's chunks.
    sizes: Tensor

    @classmethod
    def of(cls, additions: Sequence[Addition], keys: Keys) -> Self:
        numbers, versions, sizes = torch.from_numpy(numpy.array(additions, numpy.int64)).view(-1, 3).T
        return cls(keys, torch.stack([numbers, versions, torch.full_like(numbers, NEVER)]), sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def chunks(self) -> int:
        return self.keys.values.shape[1]

    @property
    def first_size(self) -> int:
        return int(self.sizes[0])

    def split(self, room: int) -> tuple[Self, Self]:
        """The leading passages that fit in `room` chunks, and the rest."""
        count = int((self.sizes.cumsum(0) <= room).sum())
        chunks = int(self.sizes[:count].sum())
        return self._part(slice(count), slice(chunks)), self._part(slice(count, None), slice(chunks, None))

    def _part(self, passages: slice, chunks: slice) -> Self:
        return type(self)(self.keys.part(slice(None), chunks), self.rows[:, passages], self.sizes[passages])


def mark_removed(rows: Tensor, numbers: Tensor, versions: Tensor) -> Tensor:
    """Writes removals, whose `numbers` are in order, into a tile's rows. Returns the versions that it wrote."""
    own, added, removed = rows
    place = torch.searchsorted(numbers, own).clamp(max=len(numbers) - 1)
    ended = (numbers[place] == own) & (added < versions[place]) & (removed == NEVER)
    written = versions[place[ended]]
    removed[ended] = written
    return written


def survivors(rows: Tensor, horizon: int) -> Tensor | None:
    """Which passages a purge keeps. None if it would free too few to be worth a copy of the tile."""
    kept = rows[2] > horizon
    return kept if int(kept.sum()) <= (1 - _DEAD_SHARE) * len(kept) else None
