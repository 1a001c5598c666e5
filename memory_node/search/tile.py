"""Whole passages' keys on the host, in arrays of fixed capacity, with the versions at which each is visible."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from memory_node.search import sign_index
from memory_node.search.candidates import Candidates
from memory_node.search.keys import Keys
from memory_node.search.passages import NEVER, Passages, mark_removed
from memory_node.search.query import Probe, Query
from memory_node.search.scoring import score_chosen, score_passages
from memory_node.search.sign_index import SignIndex, mask_of
from msa_core.runtime import pages

TILE_CHUNKS = 1 << 19
_TILE_BYTES = 1 << 29
# With fewer for each token and hit, the index would shortlist much of the tile.
_CHUNKS_PER_HIT = 128
# An indexed tile may hold this many however large its keys, so that the index serves 64 tokens at a top-k of 16.
_INDEXED_CHUNKS = 64 * 16 * _CHUNKS_PER_HIT
_CPU = torch.device("cpu")


class TileLimit(NamedTuple):
    """How large a tile may become. It is copied to be purged, and a pass holds a score for each chunk and query."""

    chunks: int = TILE_CHUNKS
    indexed: bool = False

    def chunks_of(self, keys: Keys) -> int:
        by_bytes = max(1, _TILE_BYTES // keys.values[:, :1].nbytes)
        return min(self.chunks, max(by_bytes, _INDEXED_CHUNKS) if self.indexed else by_bytes)


@dataclass
class _View:
    """What one version, through one filter, sees of a tile."""

    key: tuple[int, bytes | None]
    # By passage. None if it sees them all.
    hidden: Tensor | None
    chunk_mask: numpy.ndarray | None = None


class Tile:
    def __init__(self, like: Keys, capacity: int, indexed: bool) -> None:
        self.capacity = capacity
        self.chunks = self.passages = 0
        self._keys = Keys(*(pages.empty((len(t), capacity, *t.shape[2:]), t.dtype, _CPU) for t in like))
        self._owners = torch.empty(capacity, dtype=torch.int32)
        # For each passage: its number, and the versions at which it was added and removed.
        self._rows = torch.empty(3, capacity, dtype=torch.int64)
        self._indexed = indexed
        self._index: SignIndex | None = None
        # Of its last change. All later ones see the same.
        self._version = 0
        self._view: _View | None = None

    @property
    def keys(self) -> Keys:
        return self._keys.part(slice(None), slice(self.chunks))

    @property
    def rows(self) -> Tensor:
        return self._rows[:, : self.passages]

    @property
    def owners(self) -> Tensor:
        return self._owners[: self.chunks]

    def append(self, passages: Passages) -> None:
        new = slice(self.chunks, self.chunks + passages.chunks)
        for own, given in zip(self._keys, passages.keys, strict=True):
            own[:, new] = given
        self._owners[new] = torch.repeat_interleave(passages.sizes) + self.passages
        self._rows[:, self.passages : self.passages + len(passages)] = passages.rows
        self.chunks = new.stop
        self.passages += len(passages)
        self._changed(passages.rows[1:])
        if self._index:
            self._index.extend(self.keys)
        elif self._indexed and self.chunks >= sign_index.MIN_CHUNKS:
            self._index = SignIndex(self.keys, self.capacity)

    def remove(self, numbers: Tensor, versions: Tensor) -> None:
        """`numbers` are in order."""
        written = mark_removed(self.rows, numbers, versions)
        if len(written):
            self._changed(written)

    def copy(self, capacity: int, kept: Tensor | None = None) -> "Tile":
        """Of the passages that are `kept`, or of all."""
        tile = Tile(self._keys, capacity, self._indexed)
        passages, chunks = (slice(None), slice(None)) if kept is None else (kept, kept[self.owners])
        keys = self.keys.part(slice(None), chunks)
        tile.append(Passages(keys, self.rows[:, passages], self.owners.bincount()[passages]))
        return tile

    def search(self, layer: int, depths: Mapping[Probe, int]) -> dict[Probe, Candidates]:
        """For each probe, at least so many of the highest bounds. A passage that it can't see may come, with -inf."""
        found, scanned, keys = {}, {}, self._keys.part(layer, slice(self.chunks))
        for probe in depths:
            view = self._view_of(probe.query)
            if view.hidden is not None and view.hidden.all():
                continue
            if shortlisted := self._through_index(layer, keys, probe, view):
                found[probe] = shortlisted
            else:
                scanned[probe] = view.hidden
        scores = score_passages(keys, self.owners, self.passages, [*scanned]) if scanned else []
        for (probe, hidden), bounds in zip(scanned.items(), scores, strict=True):
            visible = bounds if hidden is None else bounds.masked_fill_(hidden, -torch.inf)
            top = visible.topk(min(depths[probe], self.passages), sorted=False)
            found[probe] = Candidates(self.rows[0][top.indices].numpy(), top.values.numpy())
        return found

    def _through_index(self, layer: int, keys: Keys, probe: Probe, view: _View) -> Candidates | None:
        """None if it must be scanned. The index finds good chunks, so it serves only scores that are a best chunk's."""
        tokens, top_k = probe.rows.shape[0], probe.query.top_k
        by_best = probe.folded and not probe.mean_of_chunks and not (probe.mean_of_tokens and tokens > 1)
        if not self._index or not by_best or tokens * top_k * _CHUNKS_PER_HIT > self.chunks:
            return None
        chunks = self._index.shortlist(layer, probe.votes, self._chunk_mask(view), top_k)
        owners = self._owners.numpy()[chunks]
        firsts = numpy.concatenate([[True], owners[1:] != owners[:-1]])
        if len(passages := owners[firsts]) < top_k:  # A few long passages have taken all the places.
            return None
        bounds = score_chosen(keys, chunks, firsts.cumsum(dtype=numpy.int32) - 1, probe)
        return Candidates(self._rows.numpy()[0, passages], bounds)

    def _view_of(self, query: Query) -> _View:
        """The last is kept, since a question asks at each router layer, and most ask the same."""
        key = (min(query.version, self._version), query.allowed)
        if not self._view or self._view.key != key:
            numbers, added, removed = self.rows
            hidden = (added > query.version) | (removed <= query.version)
            if query.allowed is not None:  # The zero at the end stands for every later number.
                bits = torch.frombuffer(bytearray(query.allowed) + b"\0", dtype=torch.uint8)
                hidden |= bits[(numbers >> 3).clamp(max=len(bits) - 1)] >> (numbers & 7) & 1 == 0
            self._view = _View(key, hidden if hidden.any() else None)
        return self._view

    def _chunk_mask(self, view: _View) -> numpy.ndarray:
        if view.chunk_mask is None:
            seen = numpy.ones(self.chunks, bool) if view.hidden is None else ~view.hidden.numpy()[self.owners.numpy()]
            view.chunk_mask = mask_of(seen)
        return view.chunk_mask

    def _changed(self, versions: Tensor) -> None:
        self._version, self._view = max(self._version, int(versions[versions != NEVER].max())), None
