"""Which weights of a layer each rank of a node holds.

A rank takes whole KV heads with their query heads, and a run of the MLP's width. The first product
of each half is split by its outputs and the second by its inputs, so each half ends in one sum.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from msa_core.checkpoint.config import DecoderConfig


class Cut(NamedTuple):
    """One projection's weight: its shape, and a rank's part of it."""

    outputs: int
    inputs: int
    rows: slice = slice(None)
    columns: slice = slice(None)


@dataclass(frozen=True)
class Partition:
    rank: int = 0
    degree: int = 1

    def of(self, count: int, each: int = 1) -> slice:
        """Its run of `count` things that are `each` wide. The lower ranks take what doesn't divide."""
        start, stop = (-(-count * rank // self.degree) for rank in (self.rank, self.rank + 1))
        return slice(start * each, stop * each)

    def narrow(self, config: DecoderConfig) -> DecoderConfig:
        """The shape of its own layers."""
        kv_heads, mlp_size = (len(range(count)[self.of(count)]) for count in (config.kv_heads, config.mlp_size))
        return replace(config, heads=kv_heads * config.heads // config.kv_heads, kv_heads=kv_heads, mlp_size=mlp_size)

    def products(self, config: DecoderConfig) -> list[dict[str, Cut]]:
        """A layer's four products in order, each with the projections that are fused in it."""
        hidden, group = config.hidden_size, config.heads // config.kv_heads
        q = Cut(config.heads * config.head_dim, hidden, self.of(config.kv_heads, group * config.head_dim))
        kv = Cut(config.kv_heads * config.head_dim, hidden, self.of(config.kv_heads, config.head_dim))
        up = Cut(config.mlp_size, hidden, self.of(config.mlp_size))
        return [
            {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv},
            {"self_attn.o_proj": Cut(hidden, q.outputs, columns=q.rows)},
            {"mlp.gate_proj": up, "mlp.up_proj": up},
            {"mlp.down_proj": Cut(hidden, up.outputs, columns=up.rows)},
        ]
