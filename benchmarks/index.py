"""The routing index against the exact scan, for one router layer at MSA-4B's shape.

No real router could encode so much in minutes. So each word has a random vector, which is longer the rarer it is,
and a chunk's key is the mean of its words'.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import texts
from benchmarks.routing import HEAD_DIM, KV_HEADS, TOP_K, table_of
from benchmarks.timing import report, seconds
from memory_node.search.query import Query
from msa_core.routing import Hit, Reductions

# Those of 100M tokens.
CHUNKS, CHUNK_TOKENS = 1_562_502, 64
PASSAGE_CHUNKS = texts.PASSAGE_TOKENS // CHUNK_TOKENS
# A native router keeps a query's tokens apart, and takes the best. A sentence encoder gives one vector.
NATIVE, ADAPTED = Reductions("mean", "max", "max"), Reductions("mean", "mean", "max")
Search = Callable[[list[Query]], list[list[Hit]]]


def prepare(given: texts.Texts) -> tuple[Tensor, Tensor]:
    """The keys, and each question's token vectors."""
    torch.manual_seed(0)
    counts = given.passages.flatten().bincount(minlength=texts.VOCABULARY)
    rarity = (given.passages.numel() / (1 + counts)).log()
    vectors = torch.randn(texts.VOCABULARY, KV_HEADS * HEAD_DIM) * rarity[:, None]
    vectors -= counts.float() @ vectors / counts.sum()
    chunks = given.passages.view(-1, CHUNK_TOKENS)
    keys = torch.empty(len(chunks), KV_HEADS * HEAD_DIM, dtype=torch.bfloat16)
    for part, out in zip(chunks.split(4096), keys.split(4096), strict=True):
        out.copy_(functional.normalize(functional.embedding_bag(part, vectors)))
    return keys.view(-1, KV_HEADS, HEAD_DIM), vectors[given.questions]


def gather(search: Search, numbers: set[int], query: Query) -> None:
    numbers.update(hit.number for hit in search([query])[0])


def compare(scan: Search, index: Search, questions: Tensor, how: Reductions) -> dict[str, float]:
    rows = (tokens if how == NATIVE else tokens.mean(0, keepdim=True) for tokens in questions)
    queries, times, kept = (
        [Query(functional.normalize(r).view(-1, 1, KV_HEADS, HEAD_DIM), 1, TOP_K, how) for r in rows],
        [],
        [],
    )
    for query in queries:
        exact, found = set(), set()
        times.append([seconds(partial(gather, *pair, query)) for pair in ((scan, exact), (index, found))])
        kept.append(len(exact & found) / TOP_K)
    scan_ms, index_ms = (median(column) * 1e3 for column in zip(*times, strict=True))
    shared_ms = median(seconds(partial(scan, queries[start : start + 8])) for start in range(0, 24, 8)) * 1e3
    figures = {"scan_ms": scan_ms, "scan_of_8_ms": shared_ms, "index_ms": index_ms}
    return figures | {"ratio": scan_ms / index_ms, "top_16_kept": mean(kept)}


@torch.inference_mode()
def measure(chunks: int = CHUNKS, folders: list[Path] | None = None) -> dict[str, float]:
    passages = chunks // PASSAGE_CHUNKS
    keys, questions = prepare(texts.from_files(folders, passages) if folders else texts.synthetic(passages))
    scan, index = (partial(table_of(keys, PASSAGE_CHUNKS, indexed).search, 0) for indexed in (False, True))
    adapted = {f"one_vector_{name}": figure for name, figure in compare(scan, index, questions, ADAPTED).items()}
    return {"chunks": len(keys)} | compare(scan, index, questions, NATIVE) | adapted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=CHUNKS)
    parser.add_argument("--text", type=Path, nargs="+", help="folders of text files, in place of synthetic text")
    arguments = parser.parse_args()
    report(**measure(arguments.chunks, arguments.text))


if __name__ == "__main__":
    main()
