"""RMS norm, with a program for each token."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def rms_norm_kernel(x, weight, out, token_stride, eps, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    inside = column < WIDTH
    values = tl.load(x + token * token_stride + column, inside, 0).to(tl.float32)
    weights = tl.load(weight + column, inside, 0)
    unit = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    # Checkpoints are trained with a rounding before the weight is applied.
    rounded = unit.to(out.dtype.element_ty).to(tl.float32)
    tl.store(out + token * WIDTH + column, rounded * weights.to(tl.float32), inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(x.shape)
    columns = triton.next_power_of_2(width)
    warps = 8 if columns > 2048 else 4
    rms_norm_kernel[(tokens,)](x, weight, out, x.stride(0), eps, WIDTH=width, COLUMNS=columns, num_warps=warps)
    return out
