"""One bank's shard in memory: every version that is still readable, from the segments applied so far."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal

import numpy
import torch
from torch import Tensor

from memory_node.search.changes import Removal
from memory_node.search.key_table import KeyTable
from memory_node.search.keys import Keys
from memory_node.search.passages import NEVER
from memory_node.search.query import Query
from memory_node.search.terms import TermTable
from memory_node.storage.parts import Part, Stay, StayIndex
from memory_node.storage.placement import Placement
from memory_node.storage.segment import Segment, Stamp
from memory_node.storage.stored import Rows, Stored
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import InvalidArgument, Unavailable
from msa_core.routing import Hit
from msa_core.transport.staging import Download


class Shard:
    def __init__(self, name: str, placement: Placement) -> None:
        self.parts: list[Part] = []
        self.layers: tuple[int, ...] = ()
        self.position = 0
        self.chunks = 0
        self._name = name
        self._placement = placement
        self._fingerprint: Fingerprint | None = None
        self._oldest = 0
        self._key_shape: tuple[int, ...] = ()
        self._form: object = None
        self._stays = StayIndex()
        read = partial(_stored_keys, self._stays)
        self._keys = KeyTable(placement.device, read, placement.indexed, budget=placement.budget)
        self._released = False

    def require_fingerprint(self, fingerprint: Fingerprint) -> None:
        if self._fingerprint:
            self._fingerprint.require(fingerprint, self._name, "the request")

    def mark_at(self, position: int) -> int:
        """For a position that it has reached."""
        parts = self.parts
        index = bisect_left(parts, position, key=lambda part: part.stored.segment.through)
        return parts[index].stored.segment.mark_at(position) if position and index < len(parts) else 0

    def require_history(self, stamp: Stamp) -> None:
        if 0 < stamp.position <= self.position and self.mark_at(stamp.position) != stamp.mark:
            raise Unavailable(f"{self._name} holds another history of the bank than the catalog, and will be rebuilt")

    def check(self, segment: Segment) -> None:
        """Refuses a segment that `apply` couldn't take, before it is written."""
        if segment.keys is not None and self._form not in (None, _form(segment)):
            raise InvalidArgument(f"the passages differ in layers, shape or precision from those of {self._name}")

    def apply(self, stored: Stored, keys: Keys | None) -> None:
        """It can't fail for lack of device memory: what doesn't fit stays on the host."""
        segment = stored.segment
        if segment.keys is not None and keys is not None:
            self.layers, self._key_shape, self._form = segment.layers, segment.keys.shape[2:], _form(segment)
            self._keys.add(segment.additions, keys)
        self.parts.append(self._index(stored, numpy.full(len(segment.additions), NEVER)))
        self.chunks += int(segment.chunks.sum())

        # A passage that failed to encode, or was purged from the log, is removed without having been added.
        removals = sorted(segment.removals)
        stays = self.stays_of(removal.number for removal in removals)
        self._keys.remove([removal for removal in removals if self._end(stays.get(removal.number, ()), removal)])
        self._fingerprint, self.position = segment.fingerprint, segment.through
        self._oldest = max(self._oldest, segment.oldest)

    def replace(self, span: slice, merged: Stored, horizon: int) -> None:
        """Swaps some parts for their merger, which lacks what was removed at or before `horizon`."""
        old = self.parts[span]
        self._stays.discard(old)
        self._placement.release({part.pooled for part in old if part.pooled})
        self._keys.purge(merged.segment.oldest)
        self._oldest = max(self._oldest, merged.segment.oldest)
        removed = numpy.concatenate([part.removed for part in old])
        self.parts[span] = [self._index(merged, removed[removed > horizon])]

    def release(self) -> None:
        """Returns its share of the device's budget. Reads that were waiting for the worker are then refused."""
        self._released = True
        self._keys.release()
        self._placement.release({part.pooled for part in self.parts if part.pooled})

    def stays_of(self, numbers: Iterable[int]) -> dict[int, list[Stay]]:
        return self._stays.find(numbers)

    def require_answerable(self, queries: Sequence[Query]) -> None:
        for query in queries:
            self._require_version(query.version)
            if query.top_k < 1 or query.vectors.dim() != 4 or not query.vectors.numel():
                raise InvalidArgument("a query needs a positive top-k and four dimensions, none of them empty")
            if self.layers and query.vectors.shape[2:] != self._key_shape:
                raise InvalidArgument(f"a query of shape {list(query.vectors.shape)} doesn't fit {self._name}")
            if not query.vectors.is_floating_point() or not numpy.isfinite(query.vectors.float().numpy()).all():
                raise InvalidArgument("a query must be finite floating-point numbers")

    def score(self, layer: int, queries: Sequence[Query]) -> list[list[Hit]]:
        """For queries that are answerable."""
        return self._keys.search(self._index_of(layer), queries)

    def term_tables(self, version: int) -> list[TermTable]:
        self._require_version(version)
        return [part.terms for part in self.parts if part.terms]

    def fetch(self, layer: int, wanted: Sequence[tuple[int, int]]) -> dict[int, Tensor]:
        """The pooled K/V of each (number, version) that is here, on the host."""
        index = self._index_of(layer)
        stays: dict[int, Stay] = {}
        here = self.stays_of(number for number, _ in wanted)
        for number, version in wanted:
            self._require_version(version)
            for stay in here.get(number, ()):
                if stay.part.pooled and stay.addition.version <= version < stay.removed:
                    stays[number] = stay
        found = _from_device(stays, index)
        on_disk = {number: stay for number, stay in stays.items() if number not in found}
        return found | dict(zip(on_disk, _read(on_disk.values(), "kv", index), strict=True))

    def _index(self, stored: Stored, removed: numpy.ndarray) -> Part:
        kv = stored.segment.kv
        part = Part(stored, None if kv is None else self._placement.place(kv), removed)
        self._stays.add(part)
        return part

    def _end(self, stays: Sequence[Stay], removal: Removal) -> bool:
        """Ends the earliest that is still open."""
        open_ = [stay for stay in stays if stay.addition.version < removal.version and stay.removed == NEVER]
        if open_:
            first = min(open_, key=lambda stay: stay.addition.version)
            first.part.removed[first.place] = removal.version
            self.chunks -= first.addition.chunks
        return bool(open_)

    def _index_of(self, layer: int) -> int:
        if self.layers and layer not in self.layers:
            raise InvalidArgument(f"layer {layer} isn't a router layer of {self._name}")
        return self.layers.index(layer) if self.layers else 0

    def _require_version(self, version: int) -> None:
        if self._released:
            raise Unavailable(f"{self._name} has unloaded the bank since this request came; send it again")
        if version > self.position:
            raise Unavailable(f"{self._name} is catching up: it has version {self.position} of {version}")
        if version < self._oldest:
            raise Unavailable(f"{self._name} has purged version {version}, which this request reads; send it again")


def _stored_keys(index: StayIndex, layer: int, numbers: Sequence[int]) -> list[Tensor]:
    stays = index.find(numbers)
    return _read([stays[number][0] for number in numbers], "keys", layer)


def _from_device(stays: dict[int, Stay], layer: int) -> dict[int, Tensor]:
    """The pooled K/V of those that have a copy on the device, which come down together."""
    parts = {
        number: stay.part.pooled.on_device[layer, stay.chunks]
        for number, stay in stays.items()
        if stay.part.pooled and stay.part.pooled.on_device is not None
    }
    if not any(part.is_cuda for part in parts.values()):
        return parts
    try:
        [joined] = Download([torch.cat(list(parts.values()))]).wait()
    except torch.OutOfMemoryError:
        return {}  # Their files have them too.
    return dict(zip(parts, joined.split([len(part) for part in parts.values()]), strict=True))


def _read(stays: Iterable[Stay], name: Literal["keys", "kv"], layer: int) -> list[Tensor]:
    wanted = [(stay.part.stored, Rows(name, layer, stay.place, stay.chunks)) for stay in stays]
    for stored, rows in wanted:
        stored.prefetch(rows)
    return [stored.read(rows) for stored, rows in wanted]


def _form(segment: Segment) -> object:
    return segment.layers, [(t.dtype, t.shape[2:]) for t in (segment.keys, segment.kv) if t is not None]
