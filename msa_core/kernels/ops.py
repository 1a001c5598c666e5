"""The fused operations that a model calls on every device: a Triton kernel where one can run, else plain PyTorch."""

import functools
from importlib import import_module

import torch
from torch import Tensor

from msa_core.errors import describe
from msa_core.kernels import operators, oracles


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x` is [tokens, hidden]."""
    if has_triton(x.device):
        return operators.rms_norm(x, weight, eps)
    return oracles.rms_norm(x, weight, eps)


def rotate_(qk: Tensor, cos: Tensor, signed_sin: Tensor, norm_weight: Tensor | None, eps: float) -> None:
    """Applies RoPE in place to `qk` [tokens, heads + KV heads, head size], which may be a view.

    With a `norm_weight` [heads + KV heads, head size], each head is RMS-normalised first.
    `cos` and `signed_sin` are [tokens, 1, head size].
    """
    if has_triton(qk.device):
        operators.rotate_(qk, cos, signed_sin, norm_weight, eps)
    else:
        oracles.rotate_(qk, cos, signed_sin, norm_weight, eps)


def silu_mul(gate_up: Tensor) -> Tensor:
    """The SiLU of the first half of [tokens, 2 * width], times the second."""
    if has_triton(gate_up.device):
        return operators.silu_mul(gate_up)
    return oracles.silu_mul(gate_up)


def has_triton(device: torch.device) -> bool:
    return triton_lacks(device) is None


@functools.cache
def triton_lacks(device: torch.device) -> str | None:
    """What Triton needs and doesn't have here, as the end of "Triton needs …"."""
    if device.type != "cuda":
        return "a CUDA device"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "a GPU of Ampere's generation or newer"
    try:
        triton = import_module("triton")
    except ImportError as error:
        return f"to be installed, as it is with torch's CUDA builds for Linux ({error})"
    try:
        # At first use, Triton compiles a small C module that calls the driver.
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return f"a C compiler, Python's headers, libcuda.so.1 and a writable TRITON_CACHE_DIR ({describe(error)})"
    return None
