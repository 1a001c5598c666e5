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

    def best(self, layer: int, query: Query, vectors: Tensor) -> list[Hit]:
        """Its top-k, and any that tie with the last of them."""
        chunk_scores = score_chunks(self.keys[layer], vectors, query.reductions)
        scores = score_passages(chunk_scores, self.owners, len(self.numbers), query.reductions)
        visible = (self.added <= query.version) & (query.version < self.removed)
        lowest = scores.masked_fill_(~visible, -torch.inf).topk(min(query.top_k, len(scores))).values[-1]
        kept = visible & (scores >= lowest)
        return list(map(Hit, self.numbers[kept].tolist(), scores[kept].tolist()))


class KeyTable:
    def __init__(self, device: torch.device, tile_chunks: int = TILE_CHUNKS) -> None:
        self._device = device
        self._tile_chunks = tile_chunks
        self._tiles: list[Tile] = []

    @property
    def key_shape(self) -> torch.Size | None:
        return self._tiles[0].keys.shape[2:] if self._tiles else None

    def add(self, additions: Sequence[Addition], keys: Tensor) -> None:
        start = 0
        for run in self._runs(additions):
            numbers, versions, chunks = torch.tensor(run, device=self._device).T
            owners = torch.repeat_interleave(chunks)
            rows = keys[:, start : start + len(owners)].to(self._device, copy=True)
            start += len(owners)
            tile = Tile(rows, owners, numbers, versions, torch.full_like(numbers, NEVER))
            # Joining only tiles of like size keeps them few, and copies each key a few times in all.
            while self._tiles and len(self._tiles[-1]) <= min(2 * len(tile), self._tile_chunks - len(tile)):
                tile = self._tiles.pop().joined(tile)
            self._tiles.append(tile)

    def remove(self, removals: Sequence[Removal]) -> None:
        """Hides passages from their removal's version on. Older versions still see them."""
        numbers, versions = torch.tensor(sorted(removals), device=self._device).T.contiguous()
        for tile in self._tiles:
            place = torch.searchsorted(numbers, tile.numbers.contiguous()).clamp(max=len(numbers) - 1)
            tile.removed = torch.where(numbers[place] == tile.numbers, versions[place], tile.removed)

    def search(self, layer: int, queries: Sequence[Query]) -> list[list[Hit]]:
        """Each query's top-k. `layer` counts router layers."""
        vectors = [query.vectors.to(self._device, torch.float32) for query in queries]
        hits: list[list[Hit]] = [[] for _ in queries]
        for tile in self._tiles:
            for i, query in enumerate(queries):
                hits[i] = best([hits[i], tile.best(layer, query, vectors[i])], query.top_k)
        return hits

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
