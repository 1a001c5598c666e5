"""Writes tokens' K and V to their slots, rounded as msa_core/kernels/quantization.py does if the cache is int8."""

import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_SCALE = tl.constexpr(2.0**-126)
# A float32 this large has no fraction, so adding it and taking it away rounds to the nearest integer, ties to even.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit(do_not_specialize=["slots"])
def store_kernel(
    kv, cache, slots, token_stride, value_stride, head_stride,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, CACHE_ROW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    row = tl.arange(0, ROWS)  # K's heads, then V's
    column = tl.arange(0, COLUMNS)[None, :]
    written = row < 2 * KV_HEADS
    inside = written[:, None] & (column < HEAD_DIM)
    sources = kv + token * token_stride + row // KV_HEADS * value_stride + row % KV_HEADS * head_stride
    targets = cache + (slot * 2 * KV_HEADS + row) * CACHE_ROW
    values = tl.load(sources[:, None] + column, inside, 0)
    if cache.dtype.element_ty == tl.int8:
        exact = values.to(tl.float32)
        # Triton's `/` is approximate, and would round some values to another code than the CPU does.
        scales = tl.maximum(tl.div_rn(tl.max(tl.abs(exact), 1), 127.0), _SMALLEST_SCALE)
        codes = (tl.div_rn(exact, scales[:, None]) + _ROUNDER) - _ROUNDER
        tl.store(targets[:, None] + column, codes.to(tl.int8), inside)
        tl.store((targets + HEAD_DIM).to(tl.pointer_type(tl.float32)), scales, written)
    else:
        tl.store(targets[:, None] + column, values, inside)


def store_kv(kv: Tensor, cache: Tensor, slots: Tensor) -> None:
    tokens, _, kv_heads, head_dim = kv.shape
    store_kernel[(tokens,)](
        kv, cache, slots, *kv.stride()[:3],
        KV_HEADS=kv_heads, HEAD_DIM=head_dim, CACHE_ROW=cache.shape[-1],
        ROWS=triton.next_power_of_2(2 * kv_heads), COLUMNS=triton.next_power_of_2(head_dim),
    )  # fmt: skip
