"""A shard's routing keys on the device, in tiles, and the scan for the best passages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from memory_node.scoring import score_chunks, score_passages
from memory_node.segment import Addition, Removal
from msa_core.routing import Hit, Reductions, best

TILE_CHUNKS = 16384
NEVER = 2**63 - 1


@dataclass(frozen=True)
class Query:
    vectors: Tensor  # [tokens, group, heads, head size]
    version: int
    top_k: int
    reductions: Reductions
    # A bit per passage number. Those past its end aren't allowed.
    allowed: bytes | None = None


@dataclass
class Tile:
    """Whole passages, so that a tile's scores are final and only its best need to be kept."""

    keys: Tensor  # [layers, chunks, heads, head size]
    owners: Tensor  # [chunks]: an index into the three below
    numbers: Tensor
    added: Tensor
    removed: Tensor

    def __len__(self) -> int:
        return len(self.owners)

    def joined(self, other: "Tile") -> "Tile":
        return Tile(
            torch.cat([self.keys, other.keys], 1),
            torch.cat([self.owners, other.owners + len(self.numbers)]),
            torch.cat([self.numbers, other.numbers]),
            torch.cat([self.added, other.added]),
            torch.cat([self.removed, other.removed]),
        )

    def only(self, kept: Tensor) -> "Tile":
        chunks, places = kept[self.owners], kept.cumsum(0) - 1
        columns = (self.numbers[kept], self.added[kept], self.removed[kept])
        return Tile(self.keys[:, chunks], places[self.owners[chunks]], *columns)

    def best(self, layer: int, query: Query, vectors: Tensor, allowed: Tensor | None) -> list[Hit]:
        """Its top-k, and any that tie with the last of them."""
        visible = (self.added <= query.version) & (query.version < self.removed)
        if allowed is not None:
            visible &= (allowed[(self.numbers >> 3).clamp(max=len(allowed) - 1)] >> (self.numbers & 7) & 1).bool()
            if not visible.any():
                return []
        chunk_scores = score_chunks(self.keys[layer], vectors, query.reductions)
        scores = score_passages(chunk_scores, self.owners, len(self.numbers), query.reductions)
        lowest = scores.masked_fill_(~visible, -torch.inf).topk(min(query.top_k, len(scores))).values[-1]
        kept = visible & (scores >= lowest)
        return list(map(Hit, self.numbers[kept].tolist(), scores[kept].tolist()))


class KeyTable:
    def __init__(self, device: torch.device, tile_chunks: int = TILE_CHUNKS) -> None:
        self._device = device
        self._tile_chunks = tile_chunks
        self._tiles: list[Tile] = []

    @property
    def nbytes(self) -> int:
        return sum(tile.keys.nbytes for tile in self._tiles)

    def add(self, additions: Sequence[Addition], keys: Tensor) -> None:
        start = 0
        for run in self._runs(additions):
            numbers, versions, chunks = torch.tensor(run, device=self._device).T
            owners = torch.repeat_interleave(chunks)
            rows = keys[:, start : start + len(owners)].to(self._device, copy=True)
            start += len(owners)
            self._push(Tile(rows, owners, numbers, versions, torch.full_like(numbers, NEVER)))

    def remove(self, removals: Sequence[Removal]) -> None:
        """Hides passages from their removal's version on. Older versions still see them.

        A passage that has moved away and back has a row for each stay, and a removal ends the one before it.
        """
        while removals:
            first = dict(sorted(removals, reverse=True))
            numbers, versions = torch.tensor(sorted(first.items()), device=self._device).T.contiguous()
            for tile in self._tiles:
                place = torch.searchsorted(numbers, tile.numbers.contiguous()).clamp(max=len(numbers) - 1)
                ended = (numbers[place] == tile.numbers) & (tile.added < versions[place]) & (tile.removed == NEVER)
                tile.removed = torch.where(ended, versions[place], tile.removed)
            removals = [removal for removal in removals if removal.version != first[removal.number]]

    def purge(self, horizon: int) -> None:
        """Frees the keys of the passages that were removed at or before `horizon`."""
        tiles, self._tiles = self._tiles[::-1], []
        while tiles:
            tile = tiles.pop()
            if (kept := tile.removed > horizon).any():
                self._push(tile if kept.all() else tile.only(kept))

    def search(self, layer: int, queries: Sequence[Query]) -> list[list[Hit]]:
        """Each query's top-k. `layer` counts router layers."""
        vectors = [query.vectors.to(self._device, torch.float32) for query in queries]
        allowed = [None if query.allowed is None else self._bits(query.allowed) for query in queries]
        hits: list[list[Hit]] = [[] for _ in queries]
        for tile in self._tiles:
            for i, query in enumerate(queries):
                hits[i] = best([hits[i], tile.best(layer, query, vectors[i], allowed[i])], query.top_k)
        return hits

    def _bits(self, allowed: bytes) -> Tensor:
        """With a zero at the end, which stands for every later number."""
        return torch.frombuffer(bytearray(allowed) + b"\0", dtype=torch.uint8).to(self._device)

    def _push(self, tile: Tile) -> None:
        """Joining only tiles of like size keeps them few, and copies each key a few times in all."""
        while self._tiles and len(self._tiles[-1]) <= min(2 * len(tile), self._tile_chunks - len(tile)):
            tile = self._tiles.pop().joined(tile)
        self._tiles.append(tile)

    def _runs(self, additions: Sequence[Addition]) -> Iterator[list[Addition]]:
        run: list[Addition] = []
        chunks = 0
        for addition in additions:
            if run and chunks + addition.chunks > self._tile_chunks:
                yield run
                run, chunks = [], 0
            run.append(addition)
            chunks += addition.chunks
        yield run
