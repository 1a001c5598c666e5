"""One router layer at MSA-4B's shape, on a synthetic bank: our scan against the published formulation."""

import argparse

import torch
from torch import Tensor

from benchmarks.timing import ceilings, report, seconds, side_by_side
from memory_node.search.changes import Addition
from memory_node.search.key_table import KeyTable
from memory_node.search.keys import Keys
from memory_node.search.query import Query
from memory_node.search.tile import TileLimit
from msa_core.routing import Reductions
from prefill_node.routing.router import fold

KV_HEADS, GROUP, HEAD_DIM, TOKENS, TOP_K = 8, 4, 128, 32, 16
ROUTER_LAYERS = 18
PASSAGE_CHUNKS = 4
SLICE_CHUNKS = 16384


def published(q: Tensor, keys: Tensor, owners: Tensor, routing_mask: Tensor) -> dict[int, float]:
    """A broadcast product to [heads, tokens, chunks] over slices of the bank, masked, then reduced.

    `q` is [KV heads, group, tokens, head size], and `keys` is [KV heads, 1, chunks, head size].
    """
    scores = torch.full((int(owners[-1]) + 1,), -torch.inf)
    for part, part_owners in zip(keys.split(SLICE_CHUNKS, 2), owners.split(SLICE_CHUNKS), strict=True):
        products = (q @ part.mT).flatten(0, 1).masked_fill_(~routing_mask[:, None], -torch.inf)
        scores.scatter_reduce_(0, part_owners, products.mean(0).amax(0), "amax")
    top = scores.topk(TOP_K)
    return dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))


def table_of(keys: Tensor, passage_chunks: int, indexed: bool = False) -> KeyTable:
    """In int8, rescoring from `keys` [chunks, heads, head size]."""
    passages = keys.split(passage_chunks)
    # A tile is as long as it would be with all of the model's router layers.
    tile_chunks = TileLimit(indexed=True).chunks_of(Keys.rounded(keys[:1].expand(ROUTER_LAYERS, 1, -1, -1)))
    table = KeyTable(torch.device("cpu"), lambda _, numbers: [passages[n] for n in numbers], indexed, tile_chunks)
    for first in range(0, len(passages), 1024):
        part = passages[first : first + 1024]
        additions = [Addition(first + i, 1, passage_chunks) for i in range(len(part))]
        table.add(additions, Keys.rounded(torch.cat(part)[None]))
    return table


@torch.inference_mode()
def measure(passages: int = 8192) -> dict[str, float]:
    torch.manual_seed(0)
    keys = torch.randn(passages * PASSAGE_CHUNKS, KV_HEADS, HEAD_DIM)
    q = torch.randn(TOKENS, GROUP, KV_HEADS, HEAD_DIM) * HEAD_DIM**-0.5
    table, how = table_of(keys, PASSAGE_CHUNKS), Reductions("mean", "max", "max")
    inputs = (
        q.permute(2, 1, 0, 3).contiguous(),
        keys.transpose(0, 1)[:, None].contiguous(),
        torch.arange(passages).repeat_interleave(PASSAGE_CHUNKS),
        torch.ones(TOKENS, dtype=torch.bool),
    )

    def ours() -> dict[int, float]:
        return dict(table.search(0, [Query(fold(q, how), 1, TOP_K, how)])[0])

    torch.testing.assert_close(ours(), published(*inputs), atol=1e-4, rtol=0)
    taken = side_by_side({"ours": lambda: seconds(ours), "published": lambda: seconds(lambda: published(*inputs))}, 15)
    return {f"{name}_ms": time * 1e3 for name, time in taken.items()} | {"ratio": taken["published"] / taken["ours"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=8192)
    report(**measure(parser.parse_args().passages), **ceilings())


if __name__ == "__main__":
    main()
