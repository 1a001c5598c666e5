"""What each Triton kernel computes, in plain PyTorch. Tests and `msa doctor` hold the kernels to these."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from msa_core.kernels.quantization import dequantize, quantize

# Queries per call when a mask is needed, which bounds the mask's size.
_QUERY_STRIP = 512


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=eps).mul_(weight)


def rotate_(qk: Tensor, cos: Tensor, signed_sin: Tensor, norm_weight: Tensor | None, eps: float) -> None:
    x = qk if norm_weight is None else rms_norm(qk, norm_weight, eps)
    swapped = x.roll(x.shape[-1] // 2, -1)
    qk.copy_(torch.addcmul(x * cos, swapped, signed_sin))


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate).mul_(up)


def store_kv(kv: Tensor, cache: Tensor, slots: Tensor) -> None:
    stored = cache.view(-1, *cache.shape[2:])
    values = quantize(kv) if cache.dtype == torch.int8 else kv.to(cache.dtype)
    if slots.is_cpu and int(slots.min()) >= 0:
        stored.index_copy_(0, slots.long(), values)
        return
    # To drop the padding would make a GPU's host wait. It repeats a real token's write, or else changes nothing.
    sources = torch.where(slots < 0, slots.argmax(), torch.arange(len(slots), device=slots.device))
    targets = slots[sources]
    stored[targets] = torch.where(targets[:, None, None, None] < 0, stored[targets], values[sources])


def paged_attention(
    q: Tensor,
    cache: Tensor,
    query_starts: Tensor,
    table_rows: Tensor,
    token_starts: Tensor,
    token_lengths: Tensor,
    memory_lengths: Tensor,
    block_tables: Tensor,
    max_query_length: int,
) -> Tensor:
    """The arguments are `PagedMetadata`'s fields, with one layer's `memory_lengths`. Padding runs give zeros."""
    out = q.new_zeros(q.shape)
    columns = (query_starts[:-1], query_starts[1:], table_rows, token_starts, token_lengths, memory_lengths)
    for start, end, row, token_start, token_length, memory_length in torch.stack(columns, 1).tolist():
        if end - start > max_query_length:
            raise ValueError(f"a run has {end - start} queries, but max_query_length is {max_query_length}")
        if token_length:
            slots = context_slots(block_tables[row], cache.shape[1], memory_length, token_start, token_length)
            out[start:end] = causal_attention(q[start:end], read_slots(cache, slots, q.dtype))
    return out


def packed_attention(q: Tensor, kv: Tensor, starts: Tensor) -> Tensor:
    out = q.new_empty(q.shape)
    for start, end in pairwise(starts.tolist()):
        out[start:end] = causal_attention(q[start:end], kv[start:end])
    return out


def context_slots(table: Tensor, block_size: int, memory_length: int, token_start: int, token_length: int) -> Tensor:
    """The cache's slots that a run sees, in order: its memory, then its tokens."""
    places = torch.arange(memory_length + token_length, device=table.device)
    places[memory_length:] += token_start - memory_length
    return table[places // block_size].long() * block_size + places % block_size


def read_slots(cache: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of these slots: [slots, 2, KV heads, head size]."""
    return dequantize(cache.flatten(0, 1).index_select(0, slots), dtype).to(dtype)


def causal_attention(q: Tensor, kv: Tensor) -> Tensor:
    """One sequence, whose queries are its last slots."""
    attend = functional.scaled_dot_product_attention
    earlier = len(kv) - len(q)
    q = q.transpose(0, 1)[None]
    k, v = kv.permute(1, 2, 0, 3)[:, None]
    if not earlier:
        return attend(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)
    # `is_causal` would align the mask top-left.
    strips = []
    for start in range(0, q.shape[2], _QUERY_STRIP):
        strip = q[:, :, start : start + _QUERY_STRIP]
        keys = earlier + start + strip.shape[2]
        mask = q.new_full((strip.shape[2], keys), -torch.inf).triu_(earlier + start + 1)
        strips.append(attend(strip, k[:, :, :keys], v[:, :, :keys], mask, enable_gqa=True))
    return torch.cat(strips, 2)[0].transpose(0, 1)
