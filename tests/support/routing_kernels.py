"""Checks of the routing kernels on the arguments of real scans.

Triton decides at import whether it interprets or compiles, so tests run this as a program: `interpret`, or an
architecture to compile for, such as `90`.
"""

import contextlib
import sys
from unittest import mock

import torch

from memory_node.search.changes import Addition
from memory_node.search.gpu import operators, oracles
from memory_node.search.gpu.budget import Budget
from memory_node.search.gpu.tiles import DeviceTiles
from memory_node.search.keys import Keys
from memory_node.search.passages import Passages
from memory_node.search.query import Probe, Query
from memory_node.search.tile import TileLimit
from msa_core.kernels import ops
from tests.support.tables import METHODS

NAMES = ("bound_chunks", "bound_passages", "rescore")
SIZES = [140, 1, 1, 5, 60, 2, 9, *[1] * 270]
# What the smallest Ampere gives a block.
_SHARED_BYTES = 99 << 10
_TYPES = {
    torch.int8: "*i8",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
}


def calls_of_a_scan(device, dtype, width, sizes=SIZES, tokens=(1, 63, 5, 130, 1, 64), layer=1, depth=7):
    """Each operator's arguments, by name, in a scan of several tiles with removals, versions and filters."""
    torch.manual_seed(0)
    stored = torch.randn(2, sum(sizes), 1, width) + 1
    keys = Keys.rounded(stored) if dtype == torch.int8 else Keys.full(stored.to(dtype))
    additions = [Addition(number, 1 + number % 3, size) for number, size in enumerate(sizes)]
    with mock.patch.object(ops, "has_triton", return_value=True):
        tiles = DeviceTiles(torch.device(device), TileLimit(160), Budget(), overflow=None)
    tiles.add(Passages.of(additions, keys))
    tiles.remove(torch.tensor([0, 3]), torch.tensor([3, 2]))
    filters = [None, b"\xd5" * 33, None, b"\x1f", b"", b"\xff" * 99]
    methods = [how for how in METHODS if how.head == "mean"]
    # Some queries score below zero everywhere, where a padded token's zero would win.
    vectors = [torch.randn(count, 1, 1, width) - count % 2 for count in tokens]
    probes = [Probe(Query(v, 2 + i % 2, 1, methods[i], filters[i])) for i, v in enumerate(vectors)]
    with contextlib.ExitStack() as stack:
        spies = {n: stack.enter_context(mock.patch.object(operators, n, wraps=getattr(operators, n))) for n in NAMES}
        tiles.begin_scan(layer, probes, depth).wait()
    return {name: spy.call_args.args for name, spy in spies.items() if spy.called}


def assert_kernels_equal_oracles(device, dtype, width):
    from memory_node.search.gpu import kernels

    def outcome(module, name, arguments):
        if name != "bound_chunks":
            return getattr(module, name)(*arguments)
        bounds = torch.full_like(arguments[-1], torch.nan)
        module.bound_chunks(*arguments[:-1], bounds)
        return bounds

    calls = calls_of_a_scan(device, dtype, width)
    assert len(calls) == (2 if dtype == torch.int8 else 3)
    for name, arguments in calls.items():
        tolerance = {"atol": 0, "rtol": 2e-7} if name == "rescore" else {"atol": 1e-4, "rtol": 1e-5}
        torch.testing.assert_close(outcome(kernels, name, arguments), outcome(oracles, name, arguments), **tolerance)


def specializations(calls):
    """By kernel: the types of its arguments, and its constants and options. No other fact may be compiled in."""
    from memory_node.search.gpu import kernels

    found = {}
    for name, arguments in calls.items():
        kernel = getattr(kernels, f"{name}_kernel")
        with mock.patch.object(kernel, "run") as run:
            getattr(kernels, name)(*arguments)
        types = {}
        for parameter, value in zip(kernel.params, run.call_args.args, strict=False):
            is_tensor = isinstance(value, torch.Tensor)
            assert value.storage_offset() == 0 if is_tensor else parameter.do_not_specialize, parameter.name
            types[parameter.name] = _TYPES[value.dtype] if is_tensor else "i32"
        found[kernel] = types, {key: v for key, v in run.call_args.kwargs.items() if key not in ("grid", "warmup")}
    return found


def assert_compiles(architecture, dtype, width):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    found = specializations(calls_of_a_scan("cpu", dtype, width))
    assert found == specializations(calls_of_a_scan("cpu", dtype, width, [1, 3, 4, 8], (1,), layer=0, depth=1))
    for kernel, (types, settings) in found.items():
        constants = {key: value for key, value in settings.items() if key.isupper()}
        options = {key: value for key, value in settings.items() if key.islower()}
        aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types.values()) if kind.startswith("*")}
        source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
        compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
        ptx = compiled.asm["ptx"]
        assert compiled.asm["cubin"] and f"sm_{architecture}" in ptx
        assert compiled.metadata.shared <= _SHARED_BYTES, compiled.metadata.shared
        if kernel.__name__ == "bound_chunks_kernel":
            assert "mma" in ptx
            # Keys are loaded 16 bytes at a time, ahead of their use.
            assert width % 16 or ("cp.async.cg" in ptx and not any(f"ld.global.{t}" in ptx for t in ("b8", "b16")))


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        # The interpreter's products in bfloat16 are wrong.
        for dtype in (torch.int8, torch.float16, torch.float32):
            assert_kernels_equal_oracles("cpu", dtype, 150)
    else:
        for dtype, width in ((torch.bfloat16, 1024), (torch.int8, 1024), (torch.float32, 576), (torch.float16, 50)):
            assert_compiles(int(sys.argv[1]), dtype, width)
