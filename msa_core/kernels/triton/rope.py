"""The per-head RMS norm and RoPE, in place. A program takes a few heads of one token, each as its two halves."""

import triton
import triton.language as tl
from torch import Tensor

_HEADS_PER_PROGRAM = 16


@triton.jit
def rotate_kernel(
    qk, cos, signed_sin, norm_weight, eps,
    token_stride, head_stride, cos_stride, sin_stride, weight_stride,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (head < HEADS) & (column < HALF)
    places = qk + token * token_stride + head * head_stride + column
    first, second = _load_halves(places, inside, HALF)
    if norm_weight is not None:
        mean_square = tl.sum(first * first + second * second, 1) / (2 * HALF)
        scale = tl.rsqrt(mean_square + eps)[:, None]
        first_weight, second_weight = _load_halves(norm_weight + head * weight_stride + column, inside, HALF)
        first = first * scale * first_weight
        second = second * scale * second_weight
    first_cos, second_cos = _load_halves(cos + token * cos_stride + column, column < HALF, HALF)
    first_sin, second_sin = _load_halves(signed_sin + token * sin_stride + column, column < HALF, HALF)
    # Several warps may read one element of a small tile, and all must do so before it is overwritten.
    tl.debug_barrier()
    tl.store(places, first * first_cos + second * first_sin, inside)
    tl.store(places + HALF, second * second_cos + first * second_sin, inside)


@triton.jit
def _load_halves(places, inside, HALF: tl.constexpr):
    return tl.load(places, inside, 0).to(tl.float32), tl.load(places + HALF, inside, 0).to(tl.float32)


def rotate_(qk: Tensor, cos: Tensor, signed_sin: Tensor, norm_weight: Tensor | None, eps: float) -> None:
    tokens, heads, head_dim = qk.shape
    half = head_dim // 2
    weight_stride = 0 if norm_weight is None else norm_weight.stride(0)
    rotate_kernel[tokens, triton.cdiv(heads, _HEADS_PER_PROGRAM)](
        qk, cos, signed_sin, norm_weight, eps,
        qk.stride(0), qk.stride(1), cos.stride(0), signed_sin.stride(0), weight_stride,
        HEADS=heads, HALF=half, ROWS=_HEADS_PER_PROGRAM, COLUMNS=triton.next_power_of_2(half),
    )  # fmt: skip
