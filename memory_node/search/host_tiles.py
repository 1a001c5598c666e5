"""The tiles of a shard's keys that are in host memory."""

from collections.abc import Mapping

from torch import Tensor

from memory_node.search.candidates import NO_CANDIDATES, Candidates
from memory_node.search.keys import Keys
from memory_node.search.passages import Passages, survivors
from memory_node.search.query import Probe
from memory_node.search.tile import Tile, TileLimit


class HostTiles:
    def __init__(self, limit: TileLimit) -> None:
        self._limit = limit
        self._tiles: list[Tile] = []

    @property
    def nbytes(self) -> int:
        return sum(tile.keys.values.nbytes for tile in self._tiles)

    def add(self, passages: Passages) -> None:
        limit = self._limit.chunks_of(passages.keys)
        while passages:
            room = limit - self._tiles[-1].chunks if self._tiles else 0
            if passages.first_size <= room:
                part, passages = passages.split(room)
                self._grow_last(part.chunks, limit)
            else:
                part, passages = passages.split(max(limit, passages.first_size))
                self._begin_tile(part.keys, part.chunks, limit)
            self._tiles[-1].append(part)

    def remove(self, numbers: Tensor, versions: Tensor) -> None:
        for tile in self._tiles:
            tile.remove(numbers, versions)

    def purge(self, horizon: int) -> None:
        for index in reversed(range(len(self._tiles))):
            tile = self._tiles[index]
            kept = survivors(tile.rows, horizon)
            if kept is not None:
                self._tiles[index : index + 1] = [tile.copy(int(kept[tile.owners].sum()), kept)] if kept.any() else []

    def scan(self, layer: int, depths: Mapping[Probe, int]) -> dict[Probe, Candidates]:
        """For each probe, so many passages of the highest bounds."""
        kept = dict.fromkeys(depths, NO_CANDIDATES)
        for tile in self._tiles:
            for probe, new in tile.search(layer, depths).items():
                kept[probe] = kept[probe].merged(new, depths[probe])
        return kept

    def _begin_tile(self, like: Keys, chunks: int, limit: int) -> None:
        """Host memory costs nothing until it is written, so all but a bank's first tile begin at their full size."""
        capacity = max(chunks, limit) if self._tiles else chunks
        self._tiles.append(Tile(like, capacity, self._limit.indexed))

    def _grow_last(self, chunks: int, limit: int) -> None:
        """The last tile doubles until it is full, so each key is copied about twice."""
        last = self._tiles[-1]
        if last.chunks + chunks > last.capacity:
            capacity = 2 * (last.chunks + chunks)
            self._tiles[-1] = last.copy(capacity if 2 * capacity < limit else limit)
