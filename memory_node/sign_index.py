"""An approximate index over one tile's keys: a bit for each of their dimensions, stored dimension by dimension.

Most of a query's length is in its largest dimensions. Each of those votes for the chunks whose keys have its
sign, the largest several times, and only the chunks with most votes are scored. Nothing is trained but a mean,
so a write is a few more bits, and a delete or a filter is a mask.
"""

import numpy
import torch
from torch import Tensor

from memory_node.keys import Keys
from msa_core import pages
from msa_core.kernels.library import kernels

# A smaller tile is scanned.
MIN_CHUNKS = 32768
# signs.cpp has the same block, takes votes 16 at a time, and counts to 4095.
BLOCK = 4096
_GROUP, _MOST_VOTES = 16, 4080
# The shares of the dimensions, from the largest down, that get a first, a second and a third vote.
_VOTES = (0.5, 0.25, 0.08)
# A query's shortlist has so many chunks for each of its top-k, and at least this share of the tile.
_PER_HIT, _SHARE = 32, 1 / 512


class SignIndex:
    def __init__(self, keys: Keys, capacity: int) -> None:
        """`keys` are the tile's so far."""
        layers, chunks, width = keys.values.shape
        sample = keys.part(slice(None), slice(None, None, max(1, chunks // BLOCK)))
        self._centre = (sample.values * sample.scales[..., None]).mean(1, keepdim=True)
        self._planes = pages.empty((layers, -(-capacity // BLOCK), width, BLOCK // 8), torch.uint8, torch.device("cpu"))
        self._chunks = 0
        self.extend(keys)

    def extend(self, keys: Keys) -> None:
        """Takes in those of `keys` that it hasn't seen."""
        start, self._chunks = self._chunks // 8 * 8, keys.values.shape[1]
        while start < self._chunks:
            block, within = divmod(start, BLOCK)
            new = keys.part(slice(None), slice(start, start := start + min(BLOCK - within, 512)))
            bits = numpy.packbits((new.values * new.scales[..., None] > self._centre).numpy(), 1, "little")
            self._planes[:, block, :, within // 8 : within // 8 + bits.shape[1]] = torch.from_numpy(bits).mT

    def shortlist(self, layer: int, rows: Tensor, allowed: Tensor, top_k: int) -> Tensor:
        """The chunks worth scoring against any of `rows`, in order. `allowed` is from `mask_of`."""
        planes, votes = self._planes[layer, : len(allowed)], _votes(rows.numpy())
        wanted = max(_PER_HIT * top_k, int(_SHARE * self._chunks / len(rows) ** 0.5))
        return (compiled if kernels() else in_numpy)(planes, torch.from_numpy(votes), allowed, wanted)


def mask_of(chunks: numpy.ndarray) -> Tensor:
    """Booleans as bits: [blocks, bytes]."""
    bits = numpy.packbits(chunks, bitorder="little")
    return torch.from_numpy(numpy.pad(bits, (0, -len(bits) % (BLOCK // 8)))).view(-1, BLOCK // 8)


def compiled(planes: Tensor, votes: Tensor, allowed: Tensor, wanted: int) -> Tensor:
    library, out = kernels(), torch.empty(1 + len(planes) * BLOCK, dtype=torch.int32)
    assert library
    library("shortlist", planes, *planes.shape[:2], votes, *votes.shape, allowed, wanted, out)
    return out[1 : 1 + int(out[0])]


def in_numpy(planes: Tensor, votes: Tensor, allowed: Tensor, wanted: int) -> Tensor:
    visible = numpy.unpackbits(allowed.numpy(), bitorder="little").astype(bool)
    chosen = numpy.zeros_like(visible)
    for row in votes.numpy():
        flips = (row[:, None] % 2 * 255).astype(numpy.uint8)
        agreeing = (numpy.unpackbits(block[row // 2] ^ flips, 1, bitorder="little") for block in planes.numpy())
        counts = numpy.concatenate([bits.sum(0, numpy.int16) for bits in agreeing])
        chosen |= visible & (counts >= numpy.sort(counts[visible])[-wanted:].min(initial=_MOST_VOTES))
    return torch.from_numpy(chosen.nonzero()[0]).int()


def _votes(rows: numpy.ndarray) -> numpy.ndarray:
    """For each row: twice a dimension, plus 1 if the row is negative there."""
    order, width = numpy.argsort(-numpy.abs(rows), 1), rows.shape[1]
    ranks = numpy.concatenate([numpy.arange(max(1, int(share * width))) for share in _VOTES])
    dimensions = numpy.sort(order[:, numpy.resize(ranks, min(-(-len(ranks) // _GROUP) * _GROUP, _MOST_VOTES))], 1)
    votes: numpy.ndarray = 2 * dimensions + (numpy.take_along_axis(rows, dimensions, 1) < 0)
    return numpy.ascontiguousarray(votes, numpy.int32)
