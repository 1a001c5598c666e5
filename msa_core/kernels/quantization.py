"""Rounds rows of numbers to int8, with a float32 scale for each.

For KV, the scale is kept in four more bytes at the end of its row. So a quantised slot is still one
tensor, which the pool, the swap space and the wire take as it is.
"""

import torch
from torch import Tensor

SCALE_BYTES = 4


def round_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and the scales [..., 1]."""
    values = values.float()
    scales = (values.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return (values / scales).round_().to(torch.int8), scales.contiguous()


def quantize(kv: Tensor) -> Tensor:
    """[..., head size] to int8 [..., head size + 4]."""
    codes, scales = round_rows(kv)
    return torch.cat([codes, scales.view(torch.int8)], -1)


def dequantize(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows that aren't int8 are returned as they are."""
    if rows.dtype != torch.int8:
        return rows
    scales = rows[..., -SCALE_BYTES:].contiguous().view(torch.float32)
    return (rows[..., :-SCALE_BYTES] * scales).to(dtype)
