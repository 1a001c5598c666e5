"""Chooses the segments to rewrite, and merges them without the passages that nobody can read any more."""

from collections.abc import Sequence

import numpy

from memory_node.storage.parts import Part, Stay
from memory_node.storage.segment import Segment, Stamp, join_chunks, join_terms
from memory_node.storage.shard import Shard

# A merger is built in memory, and appends wait for it.
MAX_BYTES = 64 << 20
MIN_RUN = 8
# Unless asked to be thorough, a segment is rewritten for its removed passages once they are this share of it.
_DEAD_SHARE = 0.25


def choose(parts: Sequence[Part], horizon: int, thorough: bool) -> slice | None:
    sizes = [part.stored.size for part in parts]
    for start in range(len(parts)):
        if end := _run_from(sizes, start):
            return slice(start, end)
    for index, part in enumerate(parts):
        dead = numpy.count_nonzero(part.removed <= horizon)
        if dead and (thorough or dead >= _DEAD_SHARE * len(part.removed)):
            return slice(index, index + 1)
    return None


def _run_from(sizes: Sequence[int], start: int) -> int | None:
    """The end of the longest run that at least doubles its largest segment, so that no byte is copied often."""
    found, total, largest = None, 0, 0
    for end in range(start + 1, len(sizes) + 1):
        total, largest = total + sizes[end - 1], max(largest, sizes[end - 1])
        if total > MAX_BYTES:
            break
        if end - start >= MIN_RUN and 2 * largest <= total:
            found = end
    return found


def merge(shard: Shard, span: slice, horizon: int) -> Segment:
    """Raises if an input is damaged, which a new checksum would hide for good."""
    parts = shard.parts[span]
    for part in parts:
        part.stored.verify()
    segments = [part.stored.segment for part in parts]
    kept = [Stay(part, place) for part in parts for place in numpy.flatnonzero(part.removed > horizon).tolist()]
    purged = [int(part.removed[part.removed <= horizon].max(initial=0)) for part in parts]
    stays = shard.stays_of(removal.number for segment in segments for removal in segment.removals)
    # A removal stays for as long as another segment holds what it removes.
    removals = [
        removal
        for segment in segments
        for removal in segment.removals
        if removal.version > horizon
        or any(stay.removed == removal.version and stay.part not in parts for stay in stays.get(removal.number, ()))
    ]
    tensors = [stay.tensors() for stay in kept]
    keys, kv, terms = ([own[name] for own in tensors if name in own] for name in ("keys", "kv", "terms"))
    return Segment(
        segments[0].after,
        segments[-1].through,
        segments[-1].fingerprint,
        shard.layers,
        [stay.addition for stay in kept],
        removals,
        join_chunks(keys),
        join_chunks(kv),
        max(purged + [segment.oldest for segment in segments]),
        [stamp for segment in segments for stamp in segment.stamps or [Stamp(segment.through, 0)]],
        *join_terms(terms),
    )
