"""Attention over one rank's stripe of the KV cache, in plain PyTorch, and how the stripes' results are merged."""

import torch
from torch import Tensor

from msa_core.attention.metadata import PagedMetadata
from msa_core.kernels.oracles import context_slots, read_slots
from msa_core.kv.parts import KVPart

# Scores that are in memory at once, for each head.
_MOST_SCORES = 1 << 19


def attend_stripe(q: Tensor, cache: Tensor, layer: int, metadata: PagedMetadata, part: KVPart) -> Tensor:
    """float32 [tokens, heads, head size + 1]: each query's result over this stripe, and then its log-sum-exp.

    The metadata counts the slots of all stripes.
    """
    out = q.new_zeros((*q.shape[:2], q.shape[2] + 1), dtype=torch.float32)
    out[..., -1] = -torch.inf
    for run, memory_length in zip(metadata.host_runs, metadata.host_memory_lengths[layer], strict=True):
        own_memory = len(range(part.stripe, memory_length, part.stripes))
        own_tokens = len(range(part.stripe, run.token_length, part.stripes))
        if not own_memory + own_tokens:
            continue
        table = metadata.block_tables[run.table_row]
        slots = context_slots(table, cache.shape[1], own_memory, run.token_start // part.stripes, own_tokens)
        kv = read_slots(cache, slots, q.dtype).float()
        # Indices among the sequence's tokens. Those of memory are negative, so every query sees them.
        keys = torch.arange(-own_memory, own_tokens, device=q.device) * part.stripes + part.stripe
        queries = torch.arange(run.token_length - run.query_length, run.token_length, device=q.device)
        at_once = max(1, _MOST_SCORES // len(kv))
        for start in range(0, run.query_length, at_once):
            strip = queries[start : start + at_once]
            tokens = slice(run.query_start + start, run.query_start + start + len(strip))
            out[tokens] = _attend(q[tokens].float(), kv, keys > strip[:, None])
    return out


def merge_stripes(results: Tensor) -> Tensor:
    """From all stripes' results, stacked. Each is weighed by its share of the softmax."""
    return (results[..., :-1] * results[..., -1:].softmax(0)).sum(0)


def _attend(q: Tensor, kv: Tensor, hidden: Tensor) -> Tensor:
    """`hidden` is [queries, keys]."""
    k, v = kv.unbind(1)
    grouped = q.unflatten(1, (k.shape[1], -1)) * q.shape[2] ** -0.5
    scores = torch.einsum("qhgd,khd->qhgk", grouped, k).masked_fill_(hidden[:, None, None], -torch.inf)
    log_sums = scores.logsumexp(-1, keepdim=True)
    weights = (scores - log_sums).exp_().nan_to_num_()  # A query may see no key of this stripe.
    return torch.cat([torch.einsum("qhgk,khd->qhgd", weights, v), log_sums], -1).flatten(1, 2)
