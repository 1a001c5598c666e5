"""The C++ kernels against PyTorch, on a small model with random weights."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.testing import assert_close

from msa_core.attention.compiled import CompiledAttention, describe_batch, describe_pool
from msa_core.attention.metadata import PagedMetadata
from msa_core.attention.pytorch import TorchAttention
from msa_core.errors import MsaError
from msa_core.kernels import oracles, structures
from msa_core.kernels.library import Kernels, address, kernels
from msa_core.kernels.quantization import round_rows
from msa_core.layers.linear import RoundedLinear
from msa_core.runtime.pages import Arena
from msa_core.selftest.attention import MEMORY_LAYER, Heads, PagedExample, RunShape, paged_example
from msa_server.doctor.check import Check, failed, run_check

_REMEDY = "Install msa-server again to rebuild the kernels, or set MSA_KERNELS=none to do without them"
_HEADS = Heads(query=6, kv=2, size=64)
_HIDDEN = 256
_MLP = 384
_EPS = 1e-6
_RUNS = (RunShape(1, 200, 37), RunShape(5, 70), RunShape(45, 110, 9), RunShape(1, 1, 3))
# The kernels round a product's inputs to 16-bit integers.
_PRODUCT_TOLERANCE = 2e-3


def check_cpu_kernels() -> Iterator[Check]:
    try:
        library = kernels()
    except (MsaError, OSError) as error:
        yield failed("kernels", error, _REMEDY)
        return
    if library is None:
        absent = "no C++ kernels are in use, so PyTorch does their work, more slowly"
        yield Check("kernels", True, f"{absent}. Installation builds them on Linux and Apple silicon, with a compiler")
        return
    yield run_check("kernel: attention", partial(_check_attention, library, int8=False), _REMEDY)
    yield run_check("kernel: attention, int8 KV", partial(_check_attention, library, int8=True), _REMEDY)
    yield run_check("kernel: int8 product", partial(_check_product, library), _REMEDY)
    yield run_check("kernel: int4 product", partial(_check_int4_product, library), _REMEDY)
    yield run_check("kernel: int8 decode step", partial(_check_step, library), _REMEDY)


class _RandomMatrix:
    def __init__(self, library: Kernels, outputs: int, inputs: int, random: torch.Generator) -> None:
        self.weight = torch.randn(outputs, inputs, generator=random) / inputs**0.5
        self.rounded = RoundedLinear(library, Arena(), 8, self.weight, None)

    def __call__(self, x: Tensor) -> Tensor:
        return x @ torch.mul(*round_rows(self.weight)).T


class _RandomLayer:
    def __init__(self, library: Kernels, random: torch.Generator) -> None:
        self._qkv = _RandomMatrix(library, (_HEADS.query + 2 * _HEADS.kv) * _HEADS.size, _HIDDEN, random)
        self._output = _RandomMatrix(library, _HIDDEN, _HEADS.query * _HEADS.size, random)
        self._gate_up = _RandomMatrix(library, 2 * _MLP, _HIDDEN, random)
        self._down = _RandomMatrix(library, _HIDDEN, _MLP, random)
        self._input_norm, self._mlp_norm = 0.5 + torch.rand(2, _HIDDEN, generator=random)
        self._qk_norm = 0.5 + torch.rand(_HEADS.query + _HEADS.kv, _HEADS.size, generator=random)
        matrices = (matrix.rounded.matrix for matrix in (self._qkv, self._output, self._gate_up, self._down))
        norms = map(address, (self._input_norm, self._mlp_norm, self._qk_norm))
        self.structure = structures.Layer(*matrices, *norms, _HIDDEN, *_HEADS, _EPS)

    def __call__(
        self, hidden: Tensor, cos: Tensor, signed_sin: Tensor, cache: Tensor, index: int, batch: PagedMetadata
    ) -> Tensor:
        qkv = self._qkv(oracles.rms_norm(hidden, self._input_norm, _EPS)).unflatten(1, (-1, _HEADS.size))
        oracles.rotate_(qkv[:, : -_HEADS.kv], cos, signed_sin, self._qk_norm, _EPS)
        oracles.store_kv(qkv[:, _HEADS.query :].unflatten(1, (2, -1)), cache, batch.slots)
        attended = TorchAttention().paged(qkv[:, : _HEADS.query], cache, index, batch)
        hidden = hidden + self._output(attended.flatten(1))
        return hidden + self._down(oracles.silu_mul(self._gate_up(oracles.rms_norm(hidden, self._mlp_norm, _EPS))))


def _check_attention(library: Kernels, int8: bool) -> str:
    example = _example(int8)
    arguments = (example.q, example.cache, MEMORY_LAYER, example.metadata)
    assert_close(CompiledAttention(library).paged(*arguments), TorchAttention().paged(*arguments), atol=1e-5, rtol=0)
    return _agreement(library)


def _check_product(library: Kernels) -> str:
    random = torch.Generator().manual_seed(0)
    matrix = _RandomMatrix(library, _MLP, _HIDDEN, random)
    x = torch.randn(7, _HIDDEN, generator=random)
    assert_close(matrix.rounded(x), matrix(x), atol=_PRODUCT_TOLERANCE, rtol=0)
    return _agreement(library)


def _check_int4_product(library: Kernels) -> str:
    """Its weights are read back through the kernel itself, and must be near those that were rounded."""
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(_MLP, _HIDDEN, generator=random) / _HIDDEN**0.5
    rounded = RoundedLinear(library, Arena(), 4, weight, None)
    read_back = rounded(torch.eye(_HIDDEN))
    assert_close(read_back, weight.T, atol=float(weight.abs().max()) / 7, rtol=0)
    x = torch.randn(7, _HIDDEN, generator=random)
    assert_close(rounded(x), x @ read_back, atol=_PRODUCT_TOLERANCE, rtol=0)
    return _agreement(library)


def _check_step(library: Kernels) -> str:
    """Two layers, of which the second has memory: what they give, and the KV that they store."""
    random = torch.Generator().manual_seed(0)
    layers = [_RandomLayer(library, random), _RandomLayer(library, random)]
    example = _example(int8=False)
    batch = example.metadata
    hidden = torch.randn(len(example.q), _HIDDEN, generator=random)
    cos, signed_sin = torch.rand(2, len(hidden), 1, _HEADS.size, generator=random)
    cache = torch.stack([example.cache, -example.cache])

    expected = hidden.clone()
    expected_cache = cache.clone()
    for index, layer in enumerate(layers):
        expected = layer(expected, cos, signed_sin, expected_cache[index], index, batch)
    stack = (structures.Layer * len(layers))(*(layer.structure for layer in layers))
    first_layer = (describe_pool(cache[0]), describe_batch(batch, 0))
    library("step", stack, len(layers), hidden, cos, signed_sin, len(hidden), *first_layer)
    assert_close(hidden, expected, atol=_PRODUCT_TOLERANCE, rtol=0)
    assert_close(cache, expected_cache, atol=_PRODUCT_TOLERANCE, rtol=0, equal_nan=True)
    return _agreement(library)


def _example(int8: bool) -> PagedExample:
    return paged_example(_RUNS, _HEADS, 16, torch.float32, int8, torch.device("cpu"))


def _agreement(library: Kernels) -> str:
    return f"the {library.name} build equals PyTorch"
