"""Picks an attention backend."""

import importlib

import torch

from msa_core.attention.compiled import HEAD_DIMS, CompiledAttention
from msa_core.attention.flash import FlashAttention
from msa_core.attention.interface import Attention
from msa_core.attention.pytorch import TorchAttention
from msa_core.errors import InvalidArgument, Unsupported, quoted
from msa_core.kernels.library import kernels


def choose_attention(
    name: str, device: torch.device, dtype: torch.dtype, head_dim: int, block_size: int | None
) -> Attention:
    """`auto` is flash-attn or the compiled kernel, wherever one can run."""
    if name not in ("auto", "torch", "flash"):
        raise InvalidArgument(f"the attention backend must be auto, torch or flash, not {quoted(name)}")
    if name != "torch":
        lacking = _flash_lacks(device, dtype, head_dim)
        if not lacking:
            return FlashAttention(block_size)
        if name == "flash":
            raise Unsupported(f"flash-attn needs {lacking}")
        if device.type == "cpu" and head_dim in HEAD_DIMS and (compiled := kernels()):
            return CompiledAttention(compiled, block_size)
    return TorchAttention(block_size)


def _flash_lacks(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "a CUDA device, Ampere or newer"
    if dtype not in (torch.float16, torch.bfloat16):
        return "float16 or bfloat16"
    if head_dim > 256 or head_dim % 8:
        return "a head size of at most 256, divisible by 8"
    try:
        importlib.import_module("flash_attn")
    except ImportError as error:
        return f"the `gpu` extra ({error})"
    return None
