"""Runs the Triton kernels without a GPU: `python -m tests.support.triton_runs interpret|compile ...`.

Triton decides at import whether it interprets or compiles, so each use needs a process of its own.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from msa_core.kernels.triton import activation, norm, packed, paged, rope, store
from msa_core.selftest.attention import RunShape
from msa_core.selftest.operators import MSA_4B, Workload, example_calls, paired_calls, require_agreement
from tests.support.shapes import ODD

CPU = torch.device("cpu")
LAUNCHERS = {
    launcher.__name__: launcher
    for launcher in (
        norm.rms_norm,
        rope.rotate_,
        activation.silu_mul,
        store.store_kv,
        paged.paged_attention,
        packed.packed_attention,
    )
}
# The interpreter takes long over each program, and decoding has 32 for each tile.
FEW_RUNS = Workload(decode=[RunShape(1, 2100, 37), RunShape(1, 0, 4)], drafts=[RunShape(7, 60, 6)])
# Counts of 1 and multiples of 16, and memory lengths that are and aren't aligned: all that Triton specialises on.
OTHER_WORKLOADS = [
    Workload([RunShape(1, 1)] * runs, [RunShape(4, 16)] * runs, [RunShape(16, 240)] * runs) for runs in (1, 16)
]


def interpret(dtype):
    for call, expected in paired_calls(ODD, FEW_RUNS, getattr(torch, dtype), CPU):
        if call.label != "drafts attention, int8 KV":  # The same kernel meets drafts and int8 in other calls.
            require_agreement(call, call.result(LAUNCHERS[call.operator]), expected)


class AbsentDriver:
    """As much of Triton's driver as compiling asks for."""

    def __init__(self, architecture):
        self._target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(architecture):
    """Goes through the launchers, so that each kernel is specialised as it would be on a GPU. Prints what was built."""
    triton.runtime.driver.set_active(AbsentDriver(int(architecture)))
    built = {}
    launch = triton.JITFunction.run

    def build(function, *arguments, **options):
        kernel = launch(function, *arguments, **options | {"warmup": True})
        built[kernel.hash] = kernel

    def launch_all(workload):
        for call in example_calls(MSA_4B, workload, torch.bfloat16, CPU):
            LAUNCHERS[call.operator](*call.arguments)

    triton.JITFunction.run = build
    launch_all(Workload())
    warmed = len(built)
    for workload in OTHER_WORKLOADS:
        launch_all(workload)
    kernels = [
        {"name": kernel.name, "shared": kernel.metadata.shared, "ptx": kernel.asm["ptx"], "size": len(kernel.kernel)}
        for kernel in built.values()
    ]
    print(json.dumps({"kernels": kernels[:warmed], "compiled_again": [kernel["name"] for kernel in kernels[warmed:]]}))


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_only}[sys.argv[1]](sys.argv[2])
