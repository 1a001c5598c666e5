"""The two kinds of attention that a model is run with."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from msa_core.attention.interface import AttentionBackend
from msa_core.attention.metadata import PackedMetadata, PagedMetadata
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
class PackedAttention:
    """For encoding: each sequence attends to itself alone, and nothing goes to the pool."""

    backend: AttentionBackend
    metadata: PackedMetadata
    # By layer, the KV that it has been given.
    seen: dict[int, Tensor] = field(default_factory=dict)

    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        self.seen[layer] = kv
        return self.backend.packed(q, kv, self.metadata)
