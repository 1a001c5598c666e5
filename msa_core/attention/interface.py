"""What an attention back end implements.

One layer's `cache` is [blocks, block size, 2, KV heads, row]. A row is a head's values, followed in an int8 cache by
their scale. Slots that no run sees may hold anything.

`q` is [tokens, heads, head size] and `kv` is [tokens, 2, KV heads, head size]. Both may be views of the fused
projection, so only their last dimension is sure to be contiguous.
"""

from typing import Protocol

from torch import Tensor

from msa_core.attention.metadata import PackedMetadata, PagedMetadata

DEFAULT_BLOCK_SIZE = 16


class AttentionBackend(Protocol):
    name: str
    block_size: int
    # Whether a step of one query a run can sit in a CUDA graph: it never waits, and reads lengths only on the device.
    capturable: bool

    def store(self, kv: Tensor, cache: Tensor, slots: Tensor) -> None:
        """Writes each token's KV to its slot, rounded if the cache is int8."""
        ...

    def paged(self, q: Tensor, cache: Tensor, layer: int, metadata: PagedMetadata) -> Tensor:
        """Attends over each run's memory and tokens, which must be stored already. The result is shaped like `q`."""
        ...

    def packed(self, q: Tensor, kv: Tensor, metadata: PackedMetadata) -> Tensor:
        """Attends causally within each sequence. The result is shaped like `q`."""
        ...
