"""How a prompt reads a bank."""

from dataclasses import dataclass

from msa_core.proto import node
from msa_core.routing import Hit, Reductions


@dataclass(frozen=True)
class Memory:
    # These two go on to the shards as they are.
    bank: node.Bank
    shards: list[node.Shard]
    version: int
    # The layers that attend to pooled K/V.
    layers: tuple[int, ...]
    top_k: int
    reductions: Reductions
    # Into the tokens after the prefix.
    routing_indices: list[int]
    # If any, nothing is routed.
    given: dict[int, list[Hit]]
    # The request's filter, as a bit per passage.
    allowed: bytes | None
