"""Registers each Triton kernel as an operator, `torch.ops.msa.*`, which is the only way that one is launched.

On CUDA an operator runs its kernel, and on a CPU its oracle. Whatever watches PyTorch's dispatcher, such as the
profiler or a stand-in device, sees a kernel as one operation with declared effects.
"""

from collections.abc import Callable
from importlib import import_module
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from msa_core.kernels import oracles

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_library = torch.library.Library("msa", "DEF")


def _define(oracle: Callable[Arguments, Result], module: str, signature: str) -> Callable[Arguments, Result]:
    """The kernel's launcher has the oracle's name and arguments, and is in `module` of msa_core.kernels.triton."""
    name = oracle.__name__

    def launch(first: Tensor, *others: object) -> object:
        launcher = getattr(import_module(f"msa_core.kernels.triton.{module}"), name)
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(first.device):
            return launcher(first, *others)

    _library.define(name + signature)
    _library.impl(name, oracle, "CPU")
    _library.impl(name, launch, "CUDA")
    operator: Callable[Arguments, Result] = getattr(torch.ops.msa, name).default
    return operator


rms_norm = _define(oracles.rms_norm, "norm", "(Tensor x, Tensor weight, float eps) -> Tensor")
rotate_ = _define(
    oracles.rotate_, "rope", "(Tensor(a!) qk, Tensor cos, Tensor signed_sin, Tensor? norm_weight, float eps) -> ()"
)
silu_mul = _define(oracles.silu_mul, "activation", "(Tensor gate_up) -> Tensor")
store_kv = _define(oracles.store_kv, "store", "(Tensor kv, Tensor(a!) cache, Tensor slots) -> ()")
paged_attention = _define(
    oracles.paged_attention,
    "paged",
    "(Tensor q, Tensor cache, Tensor query_starts, Tensor table_rows, Tensor token_starts, Tensor token_lengths,"
    " Tensor memory_lengths, Tensor block_tables, int max_query_length) -> Tensor",
)
packed_attention = _define(oracles.packed_attention, "packed", "(Tensor q, Tensor kv, Tensor starts) -> Tensor")
