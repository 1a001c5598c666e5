"""The routing index against the exact scan at a million chunks, on keys from real text.

A chunk's key is the mean of its tokens' whitened embeddings, since no real router could encode 64M tokens in minutes.
The text is by default the source code and manuals of the installed Python packages.
"""

import argparse
import random
import sysconfig
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import mean, median

import tokenizers
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from benchmarks.routing import TOP_K, table_of
from benchmarks.timing import SMOL, report, seconds
from memory_node.search.query import Query
from msa_core.checkpoint import Checkpoint
from msa_core.models.loader import load_model
from msa_core.routing import Hit, Reductions
from msa_core.runtime.folders import cache_folder
from msa_core.settings import NodeSettings
from msa_server.files.questions import read_questions

PASSAGE_CHUNKS, QUERIES, QUERY_TOKENS = 6, 64, 32
# A native router keeps a query's tokens apart, and takes the best. A sentence encoder gives one vector.
NATIVE, ADAPTED = Reductions("mean", "max", "max"), Reductions("mean", "mean", "max")
Search = Callable[[list[Query]], list[list[Hit]]]
_KINDS = (".py", ".pyi", ".h", ".md", ".rst", ".txt")


def texts(folders: list[Path]) -> Iterator[str]:
    """Files in a random order, without the lines that an earlier one had: copies would be easy to find."""
    paths = sorted(
        {path for folder in folders for path in folder.rglob("*") if path.suffix in _KINDS and path.is_file()}
    )
    random.Random(0).shuffle(paths)
    seen = set()
    for path in paths:
        lines = (line.strip() for line in path.read_text(encoding="utf-8", errors="replace").splitlines())
        yield "\n".join(line for line in lines if hash(line) not in seen and not seen.add(hash(line)))


def tokenised(checkpoint: Checkpoint, files: Iterator[str], count: int) -> Tensor:
    tokenizer, parts = tokenizers.Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")), []
    while count > sum(map(len, parts)) and (batch := list(islice(files, 64))):
        pieces = [text[start : start + 20_000] for text in batch for start in range(0, len(text), 20_000)]
        encodings = tokenizer.encode_batch_fast(pieces, add_special_tokens=False)
        parts.append(torch.tensor([*chain.from_iterable(encoding.ids for encoding in encodings)], dtype=torch.int32))
    return torch.cat(parts)[:count]


def corpus(checkpoint: Checkpoint, folders: list[Path], count: int) -> tuple[Tensor, Tensor]:
    """Held-out tokens, and `count` from other files. Tokenising takes minutes, so they are kept."""
    path = cache_folder() / f"index-benchmark-{zlib.crc32(repr((folders, count)).encode()):08x}.safetensors"
    if not path.exists():
        files = texts(folders)
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({name: tokenised(checkpoint, files, n) for name, n in (("held", 1 << 19), ("bank", count))}, path)
    tokens = load_file(path)
    return tokens["held"].view(-1, QUERY_TOKENS), tokens["bank"]


def whitened(embeddings: Tensor, sample: Tensor) -> Tensor:
    """So that the tokens of `sample` have no mean, and vary about alike in every direction."""
    units = functional.normalize(embeddings).double()
    variances, directions = torch.linalg.eigh(units[sample].T.cov())
    return ((units - units[sample].mean(0)) @ directions / (variances + 0.1 * variances.mean()).sqrt()).float()


@torch.inference_mode()
def prepare(chunks: int, folders: list[Path] | None, asked: Path | None) -> tuple[Tensor, list[Tensor]]:
    """The keys, and each question's token vectors."""
    checkpoint = Checkpoint.open(SMOL)
    model, size = load_model(checkpoint, NodeSettings(device="cpu", dtype="float32")), checkpoint.chunk_tokens
    folders = folders or [Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib", "include")]
    held_out, tokens = corpus(checkpoint, folders, chunks * size)
    passages = tokens[: len(tokens) - len(tokens) % (size * PASSAGE_CHUNKS)].view(-1, size * PASSAGE_CHUNKS)
    vectors = whitened(
        model.decoder.embed(torch.arange(model.checkpoint.vocabulary)),
        passages[:: max(1, len(passages) // 128)].flatten(),
    )
    keys = functional.embedding_bag(passages.view(-1, size), vectors)
    keys = functional.normalize(keys, out=keys)[:, None]

    questions = held_out[:: len(held_out) // QUERIES][:QUERIES]
    if asked:
        questions = [tokenised(checkpoint, iter([q.question]), 512) for q in read_questions(asked)[:QUERIES]]
    return keys, [vectors[ids] for ids in questions]


def gather(search: Search, numbers: set[int], query: Query) -> None:
    numbers.update(hit.number for hit in search([query])[0])


def compare(scan: Search, index: Search, questions: list[Tensor], how: Reductions) -> dict[str, float]:
    rows = (tokens if how == NATIVE else tokens.mean(0, keepdim=True) for tokens in questions)
    queries, times, kept = [Query(functional.normalize(r)[:, None, None], 1, TOP_K, how) for r in rows], [], []
    for query in queries:
        exact, found = set(), set()
        times.append([seconds(partial(gather, *pair, query)) for pair in ((scan, exact), (index, found))])
        kept.append(len(exact & found) / TOP_K)
    scan_ms, index_ms = (median(column) * 1e3 for column in zip(*times, strict=True))
    shared_ms = median(seconds(partial(scan, queries[start : start + 8])) for start in range(0, 24, 8)) * 1e3
    figures = {"scan_ms": scan_ms, "scan_of_8_ms": shared_ms, "index_ms": index_ms}
    return figures | {"ratio": scan_ms / index_ms, "top_16_kept": mean(kept)}


@torch.inference_mode()
def measure(chunks: int = 1_000_000, folders: list[Path] | None = None, asked: Path | None = None) -> dict[str, float]:
    keys, questions = prepare(chunks, folders, asked)
    scan, index = (partial(table_of(keys, PASSAGE_CHUNKS, indexed).search, 0) for indexed in (False, True))
    adapted = {f"one_vector_{name}": figure for name, figure in compare(scan, index, questions, ADAPTED).items()}
    return {"chunks": len(keys)} | compare(scan, index, questions, NATIVE) | adapted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=1_000_000, help="or as many as the text gives")
    parser.add_argument("--text", type=Path, nargs="+", help="folders of text files")
    parser.add_argument("--questions", type=Path, help="as for `msa eval`; default: lines of held-out files")
    arguments = parser.parse_args()
    report(**measure(arguments.chunks, arguments.text, arguments.questions))


if __name__ == "__main__":
    main()
