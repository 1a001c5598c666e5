"""KV in int8. Each head's K or V has a float32 scale, kept in four more bytes at the end of its row.

So a quantised slot is still one tensor, which the pool, the swap space and the wire take as it is.
"""

import torch
from torch import Tensor

SCALE_BYTES = 4


def quantize(kv: Tensor) -> Tensor:
    """[..., head size] to int8 [..., head size + 4]."""
    values = kv.float()
    scales = (values.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return torch.cat([(values / scales).round().to(torch.int8), scales.contiguous().view(torch.int8)], -1)


def dequantize(rows: Tensor, dtype: torch.dtype) -> Tensor:
    scales = rows[..., -SCALE_BYTES:].contiguous().view(torch.float32)
    return (rows[..., :-SCALE_BYTES] * scales).to(dtype)
