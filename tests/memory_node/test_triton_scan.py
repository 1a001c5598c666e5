"""Triton decides at import whether it interprets or compiles, so each test has a process of its own."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not find_spec("triton") and not os.environ.get("CI"), reason="needs triton"),
]

INTERPRET = """
import torch
from memory_node.search.keys import Keys
from memory_node.search.query import Probe, Query
from memory_node.search.scoring import in_pytorch
from memory_node.search.triton_scan import in_triton
from tests.support.tables import METHODS

torch.manual_seed(0)
sizes = torch.tensor([70, 1, 1, 5, 60, 2, 9])
owners, stored = torch.repeat_interleave(sizes).int(), torch.randn(1, int(sizes.sum()), 2, 50) + 1
methods = [how for how in METHODS if how.head == "mean"]
for keys in (Keys.rounded(stored), Keys.full(stored), Keys.full(stored.half()), Keys.full(stored.bfloat16())):
    # Some queries score below zero everywhere, where a padded token's zero would win.
    vectors = [torch.randn(tokens, 1, 2, 50) - tokens % 2 for tokens in (1, 33, 5, 40, 1, 32)]
    probes = [Probe(Query(v, 1, 1, how), torch.device("cpu")) for v, how in zip(vectors, methods, strict=True)]
    arguments = (keys.part(0), owners, len(sizes), probes)
    torch.testing.assert_close(in_triton(*arguments), in_pytorch(*arguments), atol=1e-4, rtol=1e-5)
"""

COMPILE = """
import sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from memory_node.search.triton_scan import BLOCKS, scan

constants = BLOCKS | {"WIDTH": 1024}
for keys in ("*i8", "*bf16"):
    types = [keys, "*fp32", "*fp32", "*i32", "*fp32", "*i32", "*fp32", "*fp32", *["i32"] * 4, *["constexpr"] * 4]
    source = ASTSource(scan, dict(zip(scan.arg_names, types, strict=True)), constants)
    kernel = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32))
    assert kernel.asm["cubin"] and f"sm_{sys.argv[1]}" in kernel.asm["ptx"] and "mma" in kernel.asm["ptx"]
    assert kernel.metadata.shared <= 99 << 10, kernel.metadata.shared  # What the smallest Ampere gives a block.
"""


def run(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_interpreter_scores_as_pytorch_does():
    run(INTERPRET, TRITON_INTERPRET="1")


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_it_compiles_to_tensor_core_code(architecture, tmp_path):
    run(COMPILE, architecture, TRITON_CACHE_DIR=str(tmp_path))
