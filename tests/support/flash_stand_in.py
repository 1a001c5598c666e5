"""Stands in for flash-attn 2 on a CPU: the same two calls, refusing what its documentation rules out."""

from itertools import pairwise

import torch


def _check(q, k, v, *indices):
    assert q.dtype in (torch.float16, torch.bfloat16), "only float16 and bfloat16"
    assert q.dtype == k.dtype == v.dtype
    assert k.shape == v.shape and q.shape[-1] == k.shape[-1]
    assert q.shape[-1] <= 256 and q.shape[-1] % 8 == 0
    assert q.shape[-2] % k.shape[-2] == 0, "query heads must be a multiple of KV heads"
    for tensor in (q, k, v, *indices):
        assert tensor.stride(-1) == 1, "the last dimension must be contiguous"
        assert tensor.device == q.device
    assert all(index.dtype == torch.int32 for index in indices), "lengths and tables must be int32"


def _pages(cache, table, length):
    assert cache.dim() == 4 and cache.shape[1] % 256 == 0, "pages must be a multiple of 256 tokens"
    assert length <= len(table) * cache.shape[1], "the table is too short"
    assert table.min() >= 0 and table.max() < len(cache)
    return cache[table.long()].flatten(0, 1)[:length]


def attend(q, k, v, causal=True):
    """One sequence, with the mask aligned bottom-right: the result, and its log-sum-exp [heads, queries]."""
    if not len(k):
        return torch.zeros_like(q), torch.full((q.shape[1], len(q)), torch.inf)  # flash-attn's own sign
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) / q.shape[-1] ** 0.5
    if causal:
        later = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1)
        scores = scores.masked_fill(later, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype), scores.logsumexp(-1)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    *, causal=False, block_table=None, return_attn_probs=False,
):  # fmt: skip
    _check(q, k, v, cu_seqlens_q, cu_seqlens_k, *([] if block_table is None else [block_table]))
    assert q.dim() == 3 and cu_seqlens_q.shape == cu_seqlens_k.shape
    assert cu_seqlens_q[0] == cu_seqlens_k[0] == 0 and cu_seqlens_q[-1] == len(q)
    assert type(max_seqlen_q) is int and max_seqlen_q >= cu_seqlens_q.diff().max()
    assert type(max_seqlen_k) is int and max_seqlen_k >= cu_seqlens_k.diff().max()
    if block_table is None:
        assert k.dim() == 3 and cu_seqlens_k[-1] == len(k)
    else:
        assert len(block_table) == len(cu_seqlens_q) - 1
    outputs = []
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for i, ((q0, q1), (k0, k1)) in enumerate(spans):
        own = [x[k0:k1] if block_table is None else _pages(x, block_table[i], k1 - k0) for x in (k, v)]
        outputs.append(attend(q[q0:q1], *own, causal))
    outs, lses = zip(*outputs, strict=True)
    return (torch.cat(outs), torch.cat(lses, 1), None) if return_attn_probs else torch.cat(outs)


def flash_attn_with_kvcache(q, k_cache, v_cache, *, cache_seqlens, block_table, causal=False, return_softmax_lse=False):
    _check(q, k_cache, v_cache, cache_seqlens, block_table)
    assert q.dim() == 4 and cache_seqlens.shape == (len(q),) and len(block_table) == len(q)
    rows = zip(q, block_table, cache_seqlens.tolist(), strict=True)
    outputs = [attend(row, _pages(k_cache, t, n), _pages(v_cache, t, n), causal) for row, t, n in rows]
    out, lse = map(torch.stack, zip(*outputs, strict=True))
    return (out, lse) if return_softmax_lse else out
