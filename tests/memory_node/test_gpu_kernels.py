"""The routing kernels in Triton."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from tests.support import routing_kernels

pytestmark = pytest.mark.skipif(not find_spec("triton") and not os.environ.get("CI"), reason="needs triton")


def run(task, **variables):
    command = [sys.executable, "-m", routing_kernels.__name__, task]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.long
def test_they_equal_their_oracles_in_the_interpreter():
    run("interpret", TRITON_INTERPRET="1")


@pytest.mark.long
@pytest.mark.parametrize("architecture", ["80", "90", "100"])
def test_they_compile_to_tensor_core_code_once_for_all_sizes(architecture, tmp_path):
    run(architecture, TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.real_gpu
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.bfloat16])
def test_they_equal_their_oracles_on_a_gpu(dtype):
    routing_kernels.assert_kernels_equal_oracles("cuda", dtype, 160)
