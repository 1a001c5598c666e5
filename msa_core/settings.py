"""What an operator can set on a node."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NodeSettings:
    device: str = "auto"
    dtype: str = "auto"
    attention: str = "auto"
    # None: the attention backend's own.
    block_size: int | None = None
    # None: sized from the memory budget.
    kv_tokens: int | None = None
    # Where a memory node keeps pooled K/V: device, host or auto.
    kv_placement: str = "auto"
    # The share of a GPU's memory that this node may fill.
    memory_fraction: float = 0.9
    # None: torch's default, one per core.
    threads: int | None = None
