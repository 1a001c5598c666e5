"""Random batches over a scattered cache, on which tests and `msa doctor` compare the back ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from msa_core.attention.metadata import PagedMetadata
from msa_core.kernels.quantization import dequantize, quantize

# The layer that has memory. The one before it has none.
MEMORY_LAYER = 1


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class RunShape(NamedTuple):
    queries: int
    tokens: int  # 0 makes it a padding run
    memory: int = 0


@dataclass(frozen=True)
class PagedExample:
    q: Tensor  # a view of a wider tensor, as the fused projection gives it
    cache: Tensor  # one layer's, with NaN in every slot that no run sees
    metadata: PagedMetadata
    contexts: list[Tensor]  # on the CPU: the KV that each run sees at `MEMORY_LAYER`, memory first


def paged_example(
    runs: Sequence[RunShape], heads: Heads, block_size: int, dtype: torch.dtype, int8: bool, device: torch.device
) -> PagedExample:
    random = torch.Generator().manual_seed(0)
    # A spare block follows the memory, as it does where another layer has more.
    token_starts = [(-(-run.memory // block_size) + 1) * block_size if run.memory else 0 for run in runs]
    width = max(-(-(start + run.tokens) // block_size) for start, run in zip(token_starts, runs, strict=True)) + 1
    tables = torch.randperm(len(runs) * width, generator=random).view(len(runs), width)
    rows = list(reversed(range(len(runs))))

    cache = torch.full((tables.numel() * block_size, 2, heads.kv, heads.size), torch.nan, dtype=dtype)
    cache = quantize(cache) if int8 else cache
    contexts = []
    slots: list[int] = []
    for run, row, start in zip(runs, rows, token_starts, strict=True):
        row_slots = (tables[row, :, None] * block_size + torch.arange(block_size)).flatten()
        seen = torch.cat([row_slots[: run.memory], row_slots[start : start + run.tokens]])
        kv = torch.randn(len(seen), *cache.shape[1:3], heads.size, generator=random).to(dtype)
        cache[seen] = quantize(kv) if int8 else kv
        contexts.append(dequantize(cache[seen], dtype))
        slots += seen[-run.queries :].tolist() if run.tokens else [-1] * run.queries

    def on_device(values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(device)

    metadata = PagedMetadata(
        slots=on_device(slots),
        query_starts=on_device([0, *accumulate(run.queries for run in runs)]),
        table_rows=on_device(rows),
        token_starts=on_device(token_starts),
        token_lengths=on_device([run.tokens for run in runs]),
        memory_lengths=on_device([[0] * len(runs), [run.memory for run in runs]]),
        block_tables=tables.int().to(device),
        max_query_length=max(run.queries for run in runs),
        max_context_length=max(run.memory + run.tokens for run in runs),
    )
    q, _ = fused_example(len(slots), heads, dtype, device)
    return PagedExample(q, cache.unflatten(0, (-1, block_size)).to(device), metadata, contexts)


def fused_example(tokens: int, heads: Heads, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """`q` and `kv`, as views of one tensor."""
    random = torch.Generator().manual_seed(1)
    qkv = torch.randn(tokens, heads.query + 2 * heads.kv, heads.size, generator=random).to(device, dtype)
    return qkv[:, : heads.query], qkv[:, heads.query :].unflatten(1, (2, heads.kv))
