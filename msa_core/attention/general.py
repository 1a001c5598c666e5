"""Attention with a sliding window, capped scores or a latent. Other layers use the usual back end."""

import math

import torch
from torch import Tensor

from msa_core.attention.interface import AttentionBackend
from msa_core.attention.metadata import PackedMetadata, PagedMetadata
from msa_core.checkpoint.config import GeneralAttention
from msa_core.kernels.oracles import context_slots, read_slots

# So many queries' scores are held at once.
_QUERY_STRIP = 256


class GeneralBackend:
    """Such a model has no pooled memory, so a run sees only its tokens."""

    # Transformers' modules may wait for the device, as a choice of experts does.
    capturable = False

    def __init__(self, usual: AttentionBackend, kind: GeneralAttention) -> None:
        self.name = usual.name
        self.block_size = usual.block_size
        self._usual = usual
        self._kind = kind

    def store(self, kv: Tensor, cache: Tensor, slots: Tensor) -> None:
        self._usual.store(kv, cache, slots)

    def paged(self, q: Tensor, cache: Tensor, layer: int, metadata: PagedMetadata) -> Tensor:
        kind, window = self._kind, self._kind.windows[layer]
        if not (kind.softcap or kind.is_latent or 0 < window < metadata.max_context_length):
            return self._usual.paged(q, cache, layer, metadata)
        out = q.new_zeros(q.shape)
        for run in metadata.host_runs:
            if run.token_length:
                unseen = max(0, run.token_length - run.query_length - window + 1) if window else 0
                table = metadata.block_tables[run.table_row]
                slots = context_slots(table, cache.shape[1], 0, run.token_start + unseen, run.token_length - unseen)
                own = slice(run.query_start, run.query_end)
                out[own] = self._attend(q[own], read_slots(cache, slots, q.dtype), window)
        return out

    def packed(self, q: Tensor, kv: Tensor, metadata: PackedMetadata) -> Tensor:
        raise NotImplementedError("only a native checkpoint encodes passages")

    def _attend(self, q: Tensor, kv: Tensor, window: int) -> Tensor:
        """One sequence, whose queries are its last slots."""
        k, v = (kv.flatten(1)[None],) * 2 if self._kind.is_latent else kv.permute(1, 2, 0, 3)
        places = torch.arange(len(kv), device=q.device)
        strips = []
        for strip, at in zip(q.split(_QUERY_STRIP), places[-len(q) :].split(_QUERY_STRIP), strict=True):
            # [KV heads, the heads that share one, queries, slots]
            scores = torch.einsum("qghd,gkd->ghqk", strip.unflatten(1, (len(k), -1)), k) / math.sqrt(q.shape[-1])
            if softcap := self._kind.softcap:
                scores = softcap * torch.tanh(scores / softcap)
            ages = at[:, None] - places
            hidden = (ages < 0) | (ages >= (window or len(kv)))
            weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1, torch.float32).to(q.dtype)
            strips.append(torch.einsum("ghqk,gkd->qghd", weights, v).flatten(1, 2))
        return torch.cat(strips)
