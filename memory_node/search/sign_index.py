"""An approximate index over one tile's keys: a bit for each of their dimensions, stored dimension by dimension.

Most of a query's length is in its largest dimensions. Each of those votes for the chunks whose keys have its
sign, the largest several times, and only the chunks with most votes are scored. Nothing is trained but a mean,
so a write is a few more bits, and a delete or a filter is a mask.
"""

import functools

import numpy
from numpy import ndarray

from memory_node.search.keys import Keys
from msa_core.kernels.library import kernels

# A smaller tile is scanned.
MIN_CHUNKS = 32768
# signs.cpp has the same block, and takes votes 16 at a time.
BLOCK = 4096
_GROUP = 16
# The shares of the dimensions, from the largest down, that get a first and a second vote.
_VOTES = (0.4, 0.16)
# Narrower keys still get the votes of this width.
_NARROW = 110
# A query's shortlist has so many chunks for each of its top-k, and at least this share of the tile.
_PER_HIT, _SHARE = 32, 1 / 384


class SignIndex:
    def __init__(self, keys: Keys, capacity: int) -> None:
        """`keys` are the tile's so far."""
        layers, chunks, width = keys.values.shape
        sample = keys.part(slice(None), slice(None, None, max(1, chunks // BLOCK)))
        self._centre = (sample.values * sample.scales[..., None]).mean(1, keepdim=True)
        self._planes = numpy.empty((layers, -(-capacity // BLOCK), width, BLOCK // 8), numpy.uint8)
        self._chunks = 0
        self.extend(keys)

    def extend(self, keys: Keys) -> None:
        """Takes in those of `keys` that it hasn't seen."""
        start, self._chunks = self._chunks // 8 * 8, keys.values.shape[1]
        while start < self._chunks:
            block, within = divmod(start, BLOCK)
            new = keys.part(slice(None), slice(start, start := start + min(BLOCK - within, 512)))
            bits = numpy.packbits((new.values * new.scales[..., None] > self._centre).numpy(), 1, "little")
            self._planes[:, block, :, within // 8 : within // 8 + bits.shape[1]] = bits.swapaxes(1, 2)

    def shortlist(self, layer: int, votes: ndarray, allowed: ndarray, top_k: int) -> ndarray:
        """The chunks worth scoring, in order. `votes` are from `votes_of`, and `allowed` from `mask_of`."""
        wanted = int(max(_PER_HIT * top_k, _SHARE * self._chunks))
        return (compiled if kernels() else in_numpy)(self._planes[layer, : allowed.shape[0]], votes, allowed, wanted)


def mask_of(chunks: ndarray) -> ndarray:
    """Booleans as bits: [blocks, bytes]."""
    bits = numpy.packbits(chunks, bitorder="little")
    return numpy.pad(bits, (0, -len(bits) % (BLOCK // 8))).reshape(-1, BLOCK // 8)


def compiled(planes: ndarray, votes: ndarray, allowed: ndarray, wanted: int) -> ndarray:
    library, out = kernels(), numpy.empty(1 + len(planes) * BLOCK, numpy.int32)
    assert library
    library("shortlist", planes, *planes.shape[:2], votes, *votes.shape, allowed, wanted, out)
    return out[1 : 1 + out[0]]


def in_numpy(planes: ndarray, votes: ndarray, allowed: ndarray, wanted: int) -> ndarray:
    visible = numpy.unpackbits(allowed, bitorder="little").astype(bool)
    counts = numpy.zeros(len(visible), numpy.int16)
    for row in votes:
        flips = (row[:, None] % 2 * 255).astype(numpy.uint8)
        agreeing = (numpy.unpackbits(block[row // 2] ^ flips, 1, bitorder="little") for block in planes)
        counts = numpy.maximum(counts, numpy.concatenate([bits.sum(0, numpy.int16) for bits in agreeing]))
    least = numpy.sort(counts[visible])[-wanted:].min(initial=votes.shape[1])
    return numpy.flatnonzero(visible & (counts >= least)).astype(numpy.int32)


def votes_of(rows: ndarray) -> ndarray:
    """For each of a query's rows: twice a dimension, plus 1 if the row is negative there."""
    dimensions = numpy.argsort(-numpy.abs(rows), 1)[:, _ranks(*rows.shape)]
    signs, places = numpy.take_along_axis(rows, dimensions, 1) < 0, numpy.arange(dimensions.shape[1])
    # A short row can't score as high, so its last votes give way to pairs that cancel.
    lengths = numpy.linalg.norm(rows, axis=1, keepdims=True)
    idle = places[::-1] < 2 * numpy.rint(len(places) / 2 * (1 - lengths / max(lengths.max(), 1e-30)))
    votes: ndarray = numpy.where(idle, places % 2, 2 * dimensions + signs).astype(numpy.int32, "C")
    votes.sort(1)
    return votes


@functools.lru_cache(256)
def _ranks(tokens: int, width: int) -> ndarray:
    """Of the dimension that casts each vote. The best of many tokens stands further out, so each needs fewer."""
    counts = (int(share * max(width / tokens**0.65, _NARROW)) for share in _VOTES)
    ranks = numpy.concatenate([numpy.arange(min(count, width)) for count in counts])
    return numpy.resize(ranks, len(ranks) + -len(ranks) % _GROUP)
