"""Waits for one router layer on one shard, as the stand-in device counts them."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.device.routing import BATCH, PASSAGE_CHUNKS, random_queries
from benchmarks.device.workload import Figures, Shape, Workload
from memory_node.search.changes import Addition
from memory_node.search.key_table import KeyTable
from memory_node.search.keys import Keys
from tests import stand_in

_TILES = 100
_TILE_CHUNKS = 64


def measure(workload: Workload) -> Figures:
    return {"routing_waits": max(count_search(workload.shape, held).waits for held in (Keys.full, Keys.rounded))}


@torch.inference_mode()
def count_search(shape: Shape, held: Callable[[Tensor], Keys]) -> stand_in.Counts:
    """For a batch of queries over 100 tiles. `held` gives the keys the form in which the device holds them."""
    stored = torch.randn(_TILES * _TILE_CHUNKS, shape.kv_heads, shape.head_dim).bfloat16()
    passages = stored.split(PASSAGE_CHUNKS)
    device = torch.device("cuda", 0)
    table = KeyTable(device, lambda _, numbers: [passages[number] for number in numbers], tile_chunks=_TILE_CHUNKS)
    table.add([Addition(number, 1, PASSAGE_CHUNKS) for number in range(len(passages))], held(stored[None]))
    if table.device_bytes != table.nbytes:
        raise RuntimeError("some keys stayed on the host, where they cost no wait")
    with stand_in.counting() as counts:
        table.search(0, random_queries(shape, BATCH))
    return counts
