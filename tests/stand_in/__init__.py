"""A strict stand-in for two CUDA devices, for a CPU build of torch. It proves nothing about speed.

    stand_in.install()
    with stand_in.counting() as counts:
        torch.ones(3, device="cuda").sum().item()
    assert counts.waits == 1, str(counts)

An operation reaches `tensor.dispatch`, which refuses what CUDA refuses (`rules`), runs it on the CPU or records it
(`graphs`), and charges for its results (`memory`). `copies` and `streams` decide what the host may see, and when.
"""

import functools
import os
from pathlib import Path

import torch

from tests.stand_in import cuda_api
from tests.stand_in.backend import library
from tests.stand_in.counters import Counts, counting
from tests.stand_in.faults import Hazard, clear_fatal_error, inject_fatal_error
from tests.stand_in.imports import after_import
from tests.stand_in.memory import DEFAULT_LIMIT, inject_out_of_memory, memory_of, set_memory_limit
from tests.stand_in.tensor import dispatch

__all__ = [
    "Counts",
    "Hazard",
    "counting",
    "inject_fatal_error",
    "inject_out_of_memory",
    "install",
    "install_in_children",
    "is_installed",
    "reset",
    "set_memory_limit",
]

# Torch withdraws a library's kernels when the library is collected.
_libraries = []


def install():
    """From now on this process has `cuda:0` and `cuda:1`. It can't be undone."""
    if is_installed():
        return
    if torch.backends.cuda.is_built():
        raise RuntimeError("the stand-in device needs a CPU build of torch")
    library().install()
    cuda_api.replace_in_torch()
    _register_kernels()
    after_import("msa_core.kernels.ops", _claim_triton)


def install_in_children():
    """Python processes that this one starts from now on get stand-ins of their own."""
    paths = [str(Path(__file__).with_name("children")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def is_installed():
    return bool(_libraries)


def reset():
    """Withdraws injected faults and memory limits."""
    clear_fatal_error()
    for index in range(torch.cuda.device_count()):
        memory_of(index).limit = DEFAULT_LIMIT
        memory_of(index).fails_from = None


def _register_kernels():
    """For what `__torch_dispatch__` never sees: factories, and the copy inside `torch.tensor`."""
    everything = torch.library.Library("_", "IMPL")
    everything.fallback(dispatch, "CUDA")
    aten = torch.library.Library("aten", "IMPL")
    aten.impl("copy_", functools.partial(dispatch, torch.ops.aten.copy_.default), "CUDA")
    _libraries.extend([everything, aten])


def _claim_triton(ops):
    """The product then calls its `msa` operators, and the stand-in runs their CPU implementations."""
    ops.has_triton = lambda device: device.type == "cuda"
