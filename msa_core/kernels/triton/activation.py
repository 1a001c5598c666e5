"""The MLP's gated SiLU."""

import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024


@triton.jit
def silu_mul_kernel(gate_up, out, token_stride, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    gates = gate_up + token * token_stride + column
    gate = tl.load(gates, inside, 0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0).to(tl.float32)
    tl.store(out + token * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    tokens = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    grid = (tokens, triton.cdiv(width, _COLUMNS))
    silu_mul_kernel[grid](gate_up, out, gate_up.stride(0), WIDTH=width, COLUMNS=_COLUMNS)
    return out
