"""One round's routing in a shard's key table: every router layer in turn, each with its wait.

The keys are drawn on the device, because 100M tokens' would take 58 GB of disk on their way through a memory node.
"""

from statistics import median

import torch
from torch import Tensor

from benchmarks.device.workload import BYTES_PER_NUMBER, CHUNK_TOKENS, TOP_K, Figures, Shape, Workload
from benchmarks.timing import seconds
from memory_node.search.changes import Addition
from memory_node.search.key_table import KeyTable
from memory_node.search.keys import Keys
from memory_node.search.query import Query
from msa_core.routing import Reductions

BATCH = 32
_QUERY_TOKENS = 32
# As in the paper's bank of 100M tokens, on average.
PASSAGE_CHUNKS = 2
_STRETCH_PASSAGES = 4096
# Of the device's free memory. The rest is for a pass's scores.
_KEY_SHARE = 0.85


def _random_table(shape: Shape, layers: int, chunks: int) -> KeyTable:
    passages = chunks // PASSAGE_CHUNKS

    def stretch(first: int) -> Tensor:
        """The same at each call: [layers, chunks, KV heads, head size]."""
        size = (layers, min(_STRETCH_PASSAGES, passages - first) * PASSAGE_CHUNKS, shape.kv_heads, shape.head_dim)
        generator = torch.Generator("cuda").manual_seed(first)
        return torch.randn(size, generator=generator, dtype=torch.bfloat16, device="cuda")

    def read(layer: int, number: int) -> Tensor:
        """The table asks only if Triton can't run."""
        place = number % _STRETCH_PASSAGES
        return stretch(number - place)[layer].narrow(0, place * PASSAGE_CHUNKS, PASSAGE_CHUNKS).cpu()

    table = KeyTable(torch.device("cuda", 0), lambda layer, numbers: [read(layer, number) for number in numbers])
    for first in range(0, passages, _STRETCH_PASSAGES):
        numbers = range(first, min(first + _STRETCH_PASSAGES, passages))
        table.add([Addition(number, 1, PASSAGE_CHUNKS) for number in numbers], Keys.full(stretch(first)))
    return table


def random_queries(shape: Shape, count: int) -> list[Query]:
    """As a prefill node sends them for MSA-4B's reductions, with the query heads of each KV head averaged."""
    size = (_QUERY_TOKENS, 1, shape.kv_heads, shape.head_dim)
    return [Query(torch.randn(size), 1, TOP_K, Reductions("mean", "max", "max")) for _ in range(count)]


@torch.inference_mode()
def measure(workload: Workload) -> Figures:
    shape = workload.shape
    routers = len(shape.router_layers)
    chunks = workload.routing_tokens // CHUNK_TOKENS
    layer_bytes = chunks * shape.kv_heads * shape.head_dim * BYTES_PER_NUMBER
    # A smaller card holds fewer layers, and scans each more than once. One is far larger than any cache.
    held = min(routers, int(torch.cuda.mem_get_info()[0] * _KEY_SHARE) // layer_bytes)
    table = _random_table(shape, held, chunks)

    def round_seconds(count: int) -> float:
        queries = random_queries(shape, count)
        return seconds(lambda: [table.search(layer % held, queries) for layer in range(routers)])

    def typical_seconds(count: int) -> float:
        round_seconds(count)
        return median(round_seconds(count) for _ in range(workload.turns))

    alone = typical_seconds(1)
    return {
        "routing_tokens": workload.routing_tokens,
        "routing_layers_held": held,
        "routing_round_ms": alone * 1e3,
        "routing_gb_per_second": routers * layer_bytes / alone / 1e9,
        f"routing_round_of_{BATCH}_queries_ms": typical_seconds(BATCH) * 1e3,
    }
