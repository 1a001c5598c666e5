"""The Triton kernels against their oracles: in Triton's interpreter, through its compiler, and on a GPU."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from msa_core.kernels import operators
from msa_core.selftest.operators import MSA_4B, Workload, paired_calls, require_agreement
from tests.support.shapes import ODD

needs_triton = pytest.mark.skipif(not find_spec("triton") and not os.environ.get("CI"), reason="needs triton")

# By architecture: the shared memory that a block may have, and the tensor cores' fastest instruction.
# Code for sm_80 is held to the limit of the smaller Ampere cards, which run the same tiles.
TARGETS = {"80": (99 << 10, "mma.sync"), "90": (227 << 10, "wgmma"), "100": (227 << 10, "tcgen05.mma")}
KERNELS = {"rms_norm", "silu_mul", "rotate", "store", "packed", "prefill", "decode", "merge"}


def run(*arguments, **variables):
    command = [sys.executable, "-m", "tests.support.triton_runs", *arguments]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@needs_triton
@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "float16"])  # The interpreter multiplies bfloat16 wrongly.
def test_each_kernel_equals_its_oracle_in_the_interpreter(dtype):
    run("interpret", dtype, TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.long
@pytest.mark.parametrize("architecture", TARGETS)
def test_each_kernel_compiles_once_for_all_batches_and_fits(architecture, tmp_path):
    report = json.loads(run("compile", architecture, TRITON_CACHE_DIR=str(tmp_path)))
    shared_bytes, product = TARGETS[architecture]
    assert report["compiled_again"] == []
    assert {kernel["name"].removesuffix("_kernel") for kernel in report["kernels"]} == KERNELS
    for kernel in report["kernels"]:
        assert kernel["size"] and f".target sm_{architecture}" in kernel["ptx"]
        assert kernel["shared"] <= shared_bytes, kernel["name"]
        if kernel["name"] in ("packed_kernel", "prefill_kernel"):
            assert product in kernel["ptx"], kernel["name"]
        if kernel["name"] == "decode_kernel":
            assert "mma" in kernel["ptx"] and "cp.async" in kernel["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(MSA_4B, torch.bfloat16), (ODD, torch.float16), (ODD, torch.float32)],
    ids=["msa-4b-bfloat16", "odd-float16", "odd-float32"],
)
def test_each_kernel_equals_its_oracle_on_a_gpu(shape, dtype):
    # The last device isn't the current one, if there are several.
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    for call, expected in paired_calls(shape, Workload(), dtype, device):
        require_agreement(call, call.result(getattr(operators, call.operator)), expected)
