"""One bank's shard in memory: every version of it, from the segments applied so far."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from memory_node.key_table import NEVER, KeyTable, Query
from memory_node.placement import Placement, PooledKV
from memory_node.segment import Segment
from msa_core.errors import InvalidArgument, Unavailable
from msa_core.fingerprint import Fingerprint
from msa_core.routing import Hit


@dataclass(slots=True)
class _Rows:
    pooled: PooledKV | None
    start: int
    count: int
    added: int
    removed: int = NEVER


class Shard:
    def __init__(self, name: str, placement: Placement) -> None:
        self.position = 0
        self.chunks = 0
        self._name = name
        self._placement = placement
        self._fingerprint: Fingerprint | None = None
        self._layers: tuple[int, ...] = ()
        self._keys = KeyTable(placement.device)
        self._key_bytes = 0
        self._rows: dict[int, _Rows] = {}

    def require_fingerprint(self, fingerprint: Fingerprint) -> None:
        if self._fingerprint:
            self._fingerprint.require(fingerprint, self._name, "the request")

    def check(self, segment: Segment) -> None:
        """Refuses a segment that `apply` couldn't take, before it is written."""
        if segment.keys is None or not self._layers:
            return
        if segment.layers != self._layers or segment.keys.shape[2:] != self._keys.key_shape:
            raise InvalidArgument(f"the routing keys differ in layers or shape from those of {self._name}")

    def apply(self, segment: Segment) -> None:
        if segment.keys is not None:
            self._layers = segment.layers
            self._placement.make_room_for_keys(segment.keys.nbytes)
            self._key_bytes += segment.keys.nbytes
            self._keys.add(segment.additions, segment.keys)
        pooled = None if segment.kv is None else self._placement.place(segment.kv)
        start = 0
        for number, version, chunks in segment.additions:
            self._rows[number] = _Rows(pooled, start, chunks, version)
            start += chunks
        self.chunks += start

        # A passage that failed to encode is removed without ever having been added.
        if removals := [removal for removal in segment.removals if removal.number in self._rows]:
            self._keys.remove(removals)
            for number, version in removals:
                self._rows[number].removed = version
                self.chunks -= self._rows[number].count
        self._fingerprint, self.position = segment.fingerprint, segment.through

    def release(self) -> None:
        """Returns its share of the device's budget."""
        self._placement.release(self._key_bytes, {rows.pooled for rows in self._rows.values() if rows.pooled})

    def score(self, layer: int, queries: Sequence[Query]) -> list[list[Hit]]:
        for query in queries:
            self._require_version(query.version)
            if query.top_k < 1 or query.vectors.dim() != 4:
                raise InvalidArgument("a query needs a positive top-k and four dimensions")
            if self._layers and query.vectors.shape[2:] != self._keys.key_shape:
                raise InvalidArgument(f"a query of shape {list(query.vectors.shape)} doesn't fit {self._name}")
        return self._keys.search(self._index_of(layer), queries)

    def fetch(self, layer: int, wanted: Sequence[tuple[int, int]]) -> dict[int, Tensor]:
        """The pooled K/V of each (number, version) that is here."""
        index, found = self._index_of(layer), {}
        for number, version in wanted:
            self._require_version(version)
            rows = self._rows.get(number)
            if rows and rows.pooled and rows.added <= version < rows.removed:
                found[number] = rows.pooled.rows(index, rows.start, rows.count)
        return found

    def _index_of(self, layer: int) -> int:
        if self._layers and layer not in self._layers:
            raise InvalidArgument(f"layer {layer} isn't a router layer of {self._name}")
        return self._layers.index(layer) if self._layers else 0

    def _require_version(self, version: int) -> None:
        if version > self.position:
            raise Unavailable(f"{self._name} is catching up: it has version {self.position} of {version}")
