"""What one rank holds of a node's KV."""

from typing import NamedTuple

import numpy


class KVPart(NamedTuple):
    """Some heads of some layers. Of a block table's slots it has every `stripes`th, from `stripe` on.

    A block's size is a multiple of `stripes`. So a slot is on the same stripe by its place in a table and in the pool.
    """

    first_layer: int
    stop_layer: int
    first_head: int
    stop_head: int
    stripe: int = 0
    stripes: int = 1

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.stop_layer)

    @property
    def heads(self) -> range:
        return range(self.first_head, self.stop_head)

    def holds(self, slots: numpy.ndarray) -> numpy.ndarray:
        """A mask of those on its stripe."""
        return numpy.asarray(slots % self.stripes == self.stripe)

    def shared_layers(self, other: "KVPart") -> range:
        """Those of which both have some of the same heads."""
        return overlap(self.layers, other.layers) if overlap(self.heads, other.heads) else range(0)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
