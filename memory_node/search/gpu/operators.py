"""Registers each routing kernel as an operator, `torch.ops.msa.*`, which is the only way that one is launched."""

from collections.abc import Callable
from importlib import import_module
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from memory_node.search.gpu import oracles

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_library = torch.library.Library("msa", "FRAGMENT")


def _define(oracle: Callable[Arguments, Result], signature: str) -> Callable[Arguments, Result]:
    """On a CPU it runs the oracle, and on CUDA the function of the same name in `kernels`, which imports Triton."""
    name = oracle.__name__

    def launch(*arguments: object) -> object:
        launcher = getattr(import_module("memory_node.search.gpu.kernels"), name)
        device = next(argument.device for argument in arguments if isinstance(argument, Tensor))
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(device):
            return launcher(*arguments)

    _library.define(name + signature)
    _library.impl(name, oracle, "CPU")
    _library.impl(name, launch, "CUDA")
    operator: Callable[Arguments, Result] = getattr(torch.ops.msa, name).default
    return operator


bound_chunks = _define(
    oracles.bound_chunks,
    "(Tensor[] values, Tensor[] terms, Tensor tiles, Tensor blocks, int layer, Tensor rows, Tensor reaches,"
    " Tensor layout, Tensor groups, Tensor(a!) bounds) -> ()",
)
bound_passages = _define(
    oracles.bound_passages, "(Tensor chunk_bounds, Tensor passages, Tensor layout, Tensor filters) -> Tensor"
)
rescore = _define(
    oracles.rescore,
    "(Tensor[] values, Tensor tiles, Tensor passages, Tensor passage_tiles, int layer, Tensor rows, Tensor layout,"
    " Tensor chosen) -> Tensor",
)
