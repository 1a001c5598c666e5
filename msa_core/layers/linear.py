"""A linear layer in the layout that its device multiplies fastest."""

import platform
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from msa_core.kernels.library import Kernels, address
from msa_core.kernels.structures import BLOCK, GROUP, GROUP_BYTES, Matrix
from msa_core.runtime.pages import Arena

_HAS_ONEDNN = (
    platform.machine() == "x86_64"
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# The batch that the packed layout is tuned for. Any other works too.
_TYPICAL_ROWS = 8
# A call to oneDNN costs about 20 µs more than one to BLAS, which a smaller matrix doesn't win back.
_LEAST_PACKED_WEIGHTS = 1 << 17
# In the order of rounding.cpp.
_STORED = (torch.float32, torch.float16, torch.bfloat16)


class FloatLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        # For the few rows of a decode step, BLAS repacks the weights at every call or uses one
        # thread. oneDNN lets us pack them once.
        is_large = weight.numel() >= _LEAST_PACKED_WEIGHTS
        self._packed = _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and is_large
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS) if self._packed else weight
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if not self._packed:
            return functional.linear(x, self._weight, self._bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, self._weight, self._bias, "none", [], "")
        return product

    def add_to(self, out: Tensor, x: Tensor) -> Tensor:
        """Adds the product to `out`, in place. On a GPU that is one kernel."""
        if x.is_cpu or self._bias is not None:
            return out.add_(self(x))
        return out.addmm_(x, self._weight.T)


class RoundedLinear:
    """Weights of 8 or 4 bits, which only the kernels can read."""

    def __init__(
        self,
        kernels: Kernels,
        arena: Arena,
        bits: int,
        weight: Tensor,
        bias: Tensor | None,
        columns: slice = slice(None),
    ) -> None:
        """It takes those `columns` of the weight."""
        self._kernels = kernels
        outputs, length = weight.shape
        inputs = range(length)[columns]
        blocks, groups = -(-outputs // BLOCK), -(-len(inputs) // GROUP)
        codes = arena.empty((blocks, groups, GROUP_BYTES[bits]), torch.int8)
        scales = arena.empty((blocks * BLOCK,), torch.float32)
        self._tensors = (codes, scales, None if bias is None else functional.pad(bias, (0, -outputs % BLOCK)))
        self.matrix = Matrix(*map(address, self._tensors), outputs, len(inputs), bits)
        stored = (weight if weight.dtype in _STORED else weight.float()).contiguous()
        kernels("round_matrix", stored, _STORED.index(stored.dtype), length, inputs.start, self.matrix)

    def __call__(self, x: Tensor) -> Tensor:
        rows, inputs = x.shape
        assert x.dtype == torch.float32 and inputs == self.matrix.inputs
        out = x.new_empty(rows, self.matrix.outputs)
        self._kernels("linear", self.matrix, x.contiguous(), rows, out)
        return out

    def add_to(self, out: Tensor, x: Tensor) -> Tensor:
        return out.add_(self(x))


Linear: TypeAlias = FloatLinear | RoundedLinear
