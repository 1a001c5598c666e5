"""Picks an attention back end."""

import importlib
import logging

import torch

from msa_core.attention.compiled import HEAD_DIMS, CompiledAttention
from msa_core.attention.flash import FlashAttention
from msa_core.attention.interface import AttentionBackend
from msa_core.attention.pytorch import TorchAttention
from msa_core.attention.triton import TritonAttention
from msa_core.errors import InvalidArgument, Unsupported, quoted
from msa_core.kernels import ops
from msa_core.kernels.library import kernels
from msa_core.kernels.quantization import SCALE_BYTES

log = logging.getLogger(__name__)

# The tiles of larger heads don't fit in a GPU's shared memory.
_MAX_HEAD_DIM = 256


def choose_attention(
    name: str, device: torch.device, dtype: torch.dtype, head_dim: int, block_size: int | None
) -> AttentionBackend:
    """`auto` is Triton on a GPU and the compiled kernel on a CPU, or PyTorch where those can't run."""
    if name == "auto":
        return _fastest(device, head_dim, block_size)
    if name == "torch":
        return TorchAttention(block_size)
    if name == "triton":
        if lacking := _triton_lacks(device, head_dim):
            raise Unsupported(f"Triton needs {lacking}")
        return TritonAttention(block_size)
    if name == "flash":
        if lacking := _flash_lacks(device, dtype, head_dim):
            raise Unsupported(f"flash-attn needs {lacking}")
        return FlashAttention(block_size)
    raise InvalidArgument(f"the attention backend must be auto, torch, triton or flash, not {quoted(name)}")


def _fastest(device: torch.device, head_dim: int, block_size: int | None) -> AttentionBackend:
    if device.type == "cuda":
        lacking = _triton_lacks(device, head_dim)
        if not lacking:
            return TritonAttention(block_size)
        log.warning("attention runs in plain PyTorch, slowly and without CUDA graphs: Triton needs %s", lacking)
    compiled = kernels() if device.type == "cpu" and head_dim in HEAD_DIMS else None
    return CompiledAttention(compiled, block_size) if compiled else TorchAttention(block_size)


def _triton_lacks(device: torch.device, head_dim: int) -> str | None:
    if not ops.has_triton(device):
        return ops.triton_lacks(device) or "to be enabled"
    # The scale that ends an int8 row is read as an aligned float32.
    if head_dim > _MAX_HEAD_DIM or head_dim % SCALE_BYTES:
        return f"a head size of at most {_MAX_HEAD_DIM}, divisible by {SCALE_BYTES}"
    return None


def _flash_lacks(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "a CUDA device, Ampere or newer"
    if dtype not in (torch.float16, torch.bfloat16):
        return "float16 or bfloat16"
    if head_dim > _MAX_HEAD_DIM or head_dim % 8:
        return f"a head size of at most {_MAX_HEAD_DIM}, divisible by 8"
    try:
        importlib.import_module("flash_attn")
    except ImportError as error:
        return f"the `gpu` extra ({error})"
    return None
