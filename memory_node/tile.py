"""Whole passages' keys in arrays of fixed capacity, with the versions at which each is visible."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from memory_node import sign_index
from memory_node.keys import Keys
from memory_node.query import Probe, Query
from memory_node.scoring import score_passages
from memory_node.sign_index import SignIndex, mask_of
from msa_core import pages

NEVER = 2**63 - 1


@dataclass
class _View:
    """What one version, through one filter, sees of a tile."""

    key: tuple[int, bytes | None]
    # By passage. None if it sees them all.
    hidden: Tensor | None
    chunk_mask: Tensor | None = None


class Tile:
    def __init__(self, like: Keys, capacity: int, device: torch.device, indexed: bool) -> None:
        self.capacity = capacity
        self.chunks = self.passages = 0
        self._keys = Keys(*(pages.empty((len(t), capacity, *t.shape[2:]), t.dtype, device) for t in like))
        self._owners = torch.empty(capacity, dtype=torch.int32, device=device)
        # For each passage: its number, and the versions at which it was added and removed.
        self._rows = torch.empty(3, capacity, dtype=torch.int64, device=device)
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

    def append(self, keys: Keys, rows: Tensor, sizes: Tensor) -> None:
        """`sizes` are the passages' chunks."""
        new = slice(self.chunks, self.chunks + keys.values.shape[1])
        for own, given in zip(self._keys, keys, strict=True):
            own[:, new] = given
        self._owners[new] = torch.repeat_interleave(sizes) + self.passages
        self._rows[:, self.passages : self.passages + len(sizes)] = rows
        self.chunks, self.passages = new.stop, self.passages + len(sizes)
        self._changed(rows[1:])
        if self._index:
            self._index.extend(self.keys)
        elif self._indexed and self.chunks >= sign_index.MIN_CHUNKS:
            self._index = SignIndex(self.keys, self.capacity)

    def remove(self, numbers: Tensor, versions: Tensor) -> None:
        """`numbers` are in order."""
        own, added, removed = self.rows
        place = torch.searchsorted(numbers, own).clamp(max=len(numbers) - 1)
        ended = (numbers[place] == own) & (added < versions[place]) & (removed == NEVER)
        if ended.any():
            removed[ended] = versions[place][ended]
            self._changed(removed[ended])

    def copy(self, capacity: int, kept: Tensor | None = None) -> "Tile":
        """Of the passages that are `kept`, or of all."""
        tile = Tile(self._keys, capacity, self._owners.device, self._indexed)
        passages, chunks = (slice(None), slice(None)) if kept is None else (kept, kept[self.owners])
        tile.append(self.keys.part(slice(None), chunks), self.rows[:, passages], self.owners.bincount()[passages])
        return tile

    def score(self, layer: int, probes: Sequence[Probe]) -> dict[Probe, tuple[Tensor, Tensor]]:
        """Passages' numbers, and bounds on their scores. One that the query can't see is left out or gets -inf."""
        found, scanned, keys, numbers = {}, {}, self.keys.part(layer), self.rows[0]
        for probe in probes:
            view = self._view_of(probe.query)
            if view.hidden is not None and view.hidden.all():
                continue
            if self._index and probe.folded and not probe.mean_of_chunks and not self._is_many(probe):
                chunks = self._index.shortlist(layer, probe.rows, self._chunk_mask(view), probe.query.top_k)
                passages, owners = self.owners.index_select(0, chunks).unique_consecutive(return_inverse=True)
                if len(passages) >= probe.query.top_k:  # Or a few long passages have taken all the places.
                    few = Keys(*(tensor.index_select(0, chunks) for tensor in keys))
                    [bounds] = score_passages(few, owners.int(), len(passages), [probe])
                    found[probe] = (numbers.index_select(0, passages), bounds)
                    continue
            scanned[probe] = view.hidden
        for probe, bounds in zip(scanned, score_passages(keys, self.owners, self.passages, [*scanned]), strict=True):
            hidden = scanned[probe]
            found[probe] = (numbers, bounds if hidden is None else bounds.masked_fill_(hidden, -torch.inf))
        return found

    def _is_many(self, probe: Probe) -> bool:
        """A query of so many tokens, or for so many hits, would shortlist much of the tile."""
        return len(probe.rows) * probe.query.top_k * 128 > self.chunks or (probe.mean_of_tokens and len(probe.rows) > 1)

    def _view_of(self, query: Query) -> _View:
        """The last is kept, since a question asks at each router layer, and most ask the same."""
        key = (min(query.version, self._version), query.allowed)
        if not self._view or self._view.key != key:
            numbers, added, removed = self.rows
            hidden = (added > query.version) | (removed <= query.version)
            if query.allowed is not None:  # The zero at the end stands for every later number.
                bits = torch.frombuffer(bytearray(query.allowed) + b"\0", dtype=torch.uint8).to(numbers.device)
                hidden |= bits[(numbers >> 3).clamp(max=len(bits) - 1)] >> (numbers & 7) & 1 == 0
            self._view = _View(key, hidden if hidden.any() else None)
        return self._view

    def _chunk_mask(self, view: _View) -> Tensor:
        if view.chunk_mask is None:
            seen = numpy.ones(self.chunks, bool) if view.hidden is None else ~view.hidden.numpy()[self.owners.numpy()]
            view.chunk_mask = mask_of(seen)
        return view.chunk_mask

    def _changed(self, versions: Tensor) -> None:
        self._version, self._view = max(self._version, int(versions[versions != NEVER].max())), None
