"""Tables on the device that let one launch read all of a shard's tiles."""

from collections.abc import Sequence

import numpy
import torch

from memory_node.search.gpu.tile import DeviceTile
from msa_core.transport.staging import upload_arrays

# The chunks that one program of the scan takes.
BLOCK_CHUNKS = 128


class Directory:
    """It holds until a tile changes, and is made without a wait. A *slot* is a chunk's place among all tiles'."""

    def __init__(self, tiles: Sequence[DeviceTile]) -> None:
        self.device = tiles[0].values.device
        self.keys = [tile.keys for tile in tiles]
        self.values = [tile.values for tile in tiles]
        self.terms = [tile.terms for tile in tiles]
        chunks = numpy.array([tile.chunks for tile in tiles])
        self.slots = int(chunks.sum())
        columns = (
            [tile.values.data_ptr() for tile in tiles],
            [tile.terms.data_ptr() for tile in tiles],
            [tile.capacity for tile in tiles],
            chunks.cumsum() - chunks,
            chunks,
        )
        table = numpy.stack(columns, 1, dtype=numpy.int64)
        counts = numpy.array([tile.passages for tile in tiles], numpy.int32)
        words, blocks, repeats = upload_arrays([table.view(numpy.int32), _blocks(chunks), counts], self.device)

        # [tiles, 5]: the addresses of its values and of its terms, its capacity, its first slot, and its chunks.
        self.tiles = words.view(torch.int64)
        # [blocks, 2]: its tile, and its first chunk there.
        self.blocks = blocks
        # [passages]
        self.passage_tiles = torch.repeat_interleave(repeats, output_size=int(counts.sum()))
        # [5, passages]: its number, the versions at which it was added and removed, its first slot, and its size.
        self.passages = torch.cat([tile.device_rows for tile in tiles], 1)
        self.passages[3].add_(self.tiles[:, 3].index_select(0, self.passage_tiles))


def _blocks(chunks: numpy.ndarray) -> numpy.ndarray:
    starts = [numpy.arange(0, count, BLOCK_CHUNKS) for count in chunks]
    tiles = numpy.repeat(numpy.arange(len(chunks)), list(map(len, starts)))
    return numpy.stack([tiles, numpy.concatenate(starts)], 1, dtype=numpy.int32)
