"""Which weights of a layer each rank of a node holds.

A rank takes whole KV heads with their query heads, and a run of the MLP's width. Where there are more ranks than KV
heads, several take the same one and share its query heads. The first product of each half is split by its outputs
and the second by its inputs, so each half ends in one sum.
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

    def of(self, count: int) -> range:
        """Its run of so many things. The lower ranks take what doesn't divide."""
        return range(-(-count * self.rank // self.degree), -(-count * (self.rank + 1) // self.degree))

    def kv_heads(self, config: DecoderConfig) -> range:
        if self.degree <= config.kv_heads:
            return self.of(config.kv_heads)
        head = self.rank * config.kv_heads // self.degree
        return range(head, head + 1)

    def heads(self, config: DecoderConfig) -> range:
        """Its query heads."""
        kv_heads = self.kv_heads(config)
        group = config.heads // config.kv_heads
        heads = range(kv_heads.start * group, kv_heads.stop * group)
        if self.degree <= config.kv_heads:
            return heads
        sharers = Partition(kv_heads.start, config.kv_heads).of(self.degree)
        own = Partition(sharers.index(self.rank), len(sharers)).of(group)
        return heads[own.start : own.stop]

    def repeats_kv(self, config: DecoderConfig) -> bool:
        """True if the rank before it has the same KV head."""
        return self.rank > 0 and Partition(self.rank - 1, self.degree).kv_heads(config) == self.kv_heads(config)

    def narrow(self, config: DecoderConfig) -> DecoderConfig:
        """The shape of its own layers."""
        mlp_size = len(self.of(config.mlp_size))
        return replace(config, heads=len(self.heads(config)), kv_heads=len(self.kv_heads(config)), mlp_size=mlp_size)

    def products(self, config: DecoderConfig) -> list[dict[str, Cut]]:
        """A layer's four products in order, each with the projections that are fused in it."""
        hidden = config.hidden_size
        q = Cut(config.heads * config.head_dim, hidden, as_slice(self.heads(config), config.head_dim))
        kv = Cut(config.kv_heads * config.head_dim, hidden, as_slice(self.kv_heads(config), config.head_dim))
        up = Cut(config.mlp_size, hidden, as_slice(self.of(config.mlp_size)))
        return [
            {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv},
            {"self_attn.o_proj": Cut(hidden, q.outputs, columns=q.rows)},
            {"mlp.gate_proj": up, "mlp.up_proj": up},
            {"mlp.down_proj": Cut(hidden, up.outputs, columns=up.rows)},
        ]


def as_slice(things: range, width: int = 1) -> slice:
    return slice(things.start * width, things.stop * width)
