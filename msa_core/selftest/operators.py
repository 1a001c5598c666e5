"""Calls of every operator on random inputs, on which tests and `msa doctor` hold the kernels to their oracles."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from msa_core.kernels import oracles
from msa_core.selftest.attention import MEMORY_LAYER, Heads, RunShape, fused_example, paged_example

_CPU = torch.device("cpu")
_EPS = 1e-6


class ModelShape(NamedTuple):
    hidden: int
    mlp: int
    heads: Heads
    block_size: int


MSA_4B = ModelShape(hidden=2560, mlp=9728, heads=Heads(query=32, kv=8, size=128), block_size=16)


class Workload(NamedTuple):
    """A batch of each kind. The lengths of the prefill's runs also serve as packed sequences."""

    decode: Sequence[RunShape] = (RunShape(1, 2200, 37), RunShape(1, 0), RunShape(1, 1))
    drafts: Sequence[RunShape] = (RunShape(7, 66), RunShape(2, 30, 70))
    prefill: Sequence[RunShape] = (RunShape(70, 150, 21), RunShape(1, 9, 3), RunShape(1, 0), RunShape(33, 33))


class Call(NamedTuple):
    label: str
    operator: str
    arguments: tuple[object, ...]
    # For an operator that returns nothing: the whole of the tensor that it writes into.
    written: Tensor | None = None

    def result(self, function: Callable[..., Tensor | None]) -> Tensor:
        returned = function(*self.arguments)
        result = returned if self.written is None else self.written
        assert result is not None
        return result.cpu()


def example_calls(shape: ModelShape, workload: Workload, dtype: torch.dtype, device: torch.device) -> Iterator[Call]:
    """The inputs are the same on every device."""
    tokens = sum(run.queries for run in workload.prefill)
    yield from _fused_calls(shape, tokens, dtype, device)
    starts = torch.tensor([0, *accumulate(run.queries for run in workload.prefill)], dtype=torch.int32).to(device)
    yield Call("packed attention", "packed_attention", (*fused_example(tokens, shape.heads, dtype, device), starts))
    for int8 in (False, True):
        yield from _cache_calls(shape, workload, dtype, int8, device)


def paired_calls(
    shape: ModelShape, workload: Workload, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[Call, Tensor]]:
    """Each call on `device`, with what its oracle gives on the CPU."""
    on_cpu = example_calls(shape, workload, dtype, _CPU)
    for call, twin in zip(example_calls(shape, workload, dtype, device), on_cpu, strict=True):
        yield call, twin.result(getattr(oracles, twin.operator))


def require_agreement(call: Call, actual: Tensor, expected: Tensor) -> None:
    """Raises AssertionError. Stored KV must be the same bit for bit, and the rest to within rounding."""
    tolerance = 0.0 if call.operator == "store_kv" else rounding_tolerance(expected.dtype)
    torch.testing.assert_close(
        actual, expected, atol=tolerance, rtol=tolerance, msg=lambda message: f"{call.label}: {message}"
    )


def rounding_tolerance(dtype: torch.dtype) -> float:
    """A few roundings in 16 bits. In float32, the order of long sums counts for more."""
    return max(4 * torch.finfo(dtype).eps, 1e-5)


def _fused_calls(shape: ModelShape, tokens: int, dtype: torch.dtype, device: torch.device) -> Iterator[Call]:
    random = torch.Generator().manual_seed(0)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=random).to(device, dtype)

    yield Call("RMS norm", "rms_norm", (normal(tokens, shape.hidden), normal(shape.hidden), _EPS))
    yield Call("gated SiLU", "silu_mul", (normal(tokens, 2 * shape.mlp),))

    heads = shape.heads
    rotated = heads.query + heads.kv
    angles = 3 * torch.randn(tokens, 1, heads.size // 2, generator=random)
    cos = torch.cat([angles.cos(), angles.cos()], -1).to(device, dtype)
    signed_sin = torch.cat([-angles.sin(), angles.sin()], -1).to(device, dtype)
    norm_weight = (0.5 + torch.rand(rotated, heads.size, generator=random)).to(device, dtype)
    for label, weight in (("RoPE", None), ("RoPE with QK norm", norm_weight)):
        qkv = normal(tokens, rotated + heads.kv, heads.size)
        yield Call(label, "rotate_", (qkv[:, :rotated], cos, signed_sin, weight, _EPS), written=qkv)


def _cache_calls(
    shape: ModelShape, workload: Workload, dtype: torch.dtype, int8: bool, device: torch.device
) -> Iterator[Call]:
    suffix = ", int8 KV" if int8 else ""
    for kind, runs in workload._asdict().items():
        example = paged_example(runs, shape.heads, shape.block_size, dtype, int8, device)
        batch = example.metadata
        by_run = (batch.query_starts, batch.table_rows, batch.token_starts, batch.token_lengths)
        rest = (batch.memory_lengths[MEMORY_LAYER], batch.block_tables, batch.max_query_length)
        yield Call(f"{kind} attention{suffix}", "paged_attention", (example.q, example.cache, *by_run, *rest))

    # The last batch's slots are scattered, and include padding.
    _, kv = fused_example(len(batch.slots), shape.heads, dtype, device)
    cache = torch.ones_like(example.cache)
    yield Call(f"KV store{suffix}", "store_kv", (kv, cache, batch.slots), written=cache)
