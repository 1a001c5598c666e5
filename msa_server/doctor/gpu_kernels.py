"""Each Triton kernel against its oracle, at the model's shape."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from msa_core.kernels import operators, ops
from msa_core.runtime.device import dtype_name
from msa_core.selftest.operators import Call, ModelShape, Workload, paired_calls, require_agreement
from msa_server.doctor.check import Check, failed, run_check

_REMEDY = "Install the Triton that this torch requires (`pip check` tells), and report the fault if it stays"


def check_gpu_kernels(shape: ModelShape, dtype: torch.dtype, device: torch.device) -> Iterator[Check]:
    if not ops.has_triton(device):
        consequence = "Until it has that, the server runs in plain PyTorch, slowly and without CUDA graphs"
        yield Check("kernels", False, f"Triton needs {ops.triton_lacks(device)}. {consequence}")
        return
    try:
        for call, expected in paired_calls(shape, Workload(), dtype, device):
            yield run_check(f"kernel: {call.label}", partial(_compare, call, expected, dtype), _REMEDY)
    except Exception as error:
        yield failed("kernels", error, "Their inputs couldn't be put on the device: mend any failure above first")


def _compare(call: Call, expected: Tensor, dtype: torch.dtype) -> str:
    require_agreement(call, call.result(getattr(operators, call.operator)), expected)
    return f"Triton equals PyTorch in {dtype_name(dtype)}"
