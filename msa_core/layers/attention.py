"""The kinds of attention that a model is run with."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from msa_core.attention.interface import AttentionBackend
from msa_core.attention.metadata import PackedMetadata, PagedMetadata
from msa_core.attention.stripe import attend_stripe, merge_stripes
from msa_core.distributed.group import Group
from msa_core.distributed.partition import as_slice
from msa_core.kv.cache import KVCache


@dataclass(frozen=True)
class PagedAttention:
    """For prefill and decode: writes each token's KV to the pool, and attends to the pool."""

    backend: AttentionBackend
    cache: KVCache
    metadata: PagedMetadata
    # Called with each layer, once its KV is in the pool.
    on_stored: Callable[[int], None] | None = None

    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        self.cache.settle()  # Not sooner, so that memory from the host travels while this layer projects.
        blocks = self.cache.layers[layer]
        self.backend.store(kv, blocks, self.metadata.slots)
        if self.on_stored:
            self.on_stored(layer)
        return self.backend.paged(q, blocks, layer, self.metadata)


@dataclass(frozen=True)
class StripedAttention:
    """The same, where each of a layer's ranks holds all heads of some slots. Each attends for all, and they merge."""

    paged: PagedAttention
    group: Group

    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        cache, metadata = self.paged.cache, self.paged.metadata
        part = cache.part
        all_q, all_kv = self._all_heads(q, kv)
        own_slots = torch.where(metadata.slots % part.stripes == part.stripe, metadata.slots // part.stripes, -1)
        cache.settle()
        self.paged.backend.store(all_kv, cache.layers[layer], own_slots)
        if self.paged.on_stored:
            self.paged.on_stored(layer)
        results = self.group.stack(attend_stripe(all_q, cache.layers[layer], layer, metadata, part))
        own_heads = as_slice(self.group.partition.heads(self.group.mesh.config))
        return merge_stripes(results[:, :, own_heads]).to(q.dtype)

    def _all_heads(self, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        """As a sum with zeros, since ranks may have unequal numbers of heads."""
        config, partition = self.group.mesh.config, self.group.partition
        qkv = q.new_zeros(len(q), config.heads + 2 * config.kv_heads, config.head_dim)
        all_q = qkv[:, : config.heads]
        all_kv = qkv[:, config.heads :].unflatten(1, (2, -1))
        all_q[:, as_slice(partition.heads(config))] = q
        if not partition.repeats_kv(config):
            all_kv[:, :, as_slice(partition.kv_heads(config))] = kv
        self.group.sum(qkv)
        return all_q, all_kv


@dataclass(frozen=True)
class PackedAttention:
    """For encoding: each sequence attends to itself alone, and nothing goes to the pool."""

    backend: AttentionBackend
    metadata: PackedMetadata
    # By layer, the KV that it has been given.
    seen: dict[int, Tensor] = field(default_factory=dict)

    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        self.seen[layer] = kv
        return self.backend.packed(q, kv, self.metadata)
