"""Which layers, heads and slots each rank of a node has. Ranks are numbered stage by stage."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from msa_core.checkpoint.config import DecoderConfig
from msa_core.distributed.partition import Partition
from msa_core.errors import InvalidArgument, quoted
from msa_core.kv.parts import KVPart, overlap
from msa_core.settings import NodeSettings


class Stage(NamedTuple):
    layers: range
    ranks: range


@dataclass(frozen=True)
class Mesh:
    config: DecoderConfig
    stages: tuple[Stage, ...]
    # How many ranks share each block by its slots. 1 if they share it by heads.
    stripes: int = 1

    @classmethod
    def of(cls, config: DecoderConfig, settings: NodeSettings) -> "Mesh":
        tp = settings.tp
        if tp > config.heads:
            raise InvalidArgument(f"the model has {config.heads} attention heads, so {tp} ranks can't share a layer")
        counts = _layer_counts(config.depth, settings)
        if config.general and tp * len(counts) > 1:
            raise InvalidArgument("this model runs on the general path, where a node has one rank")
        bounds = pairwise(accumulate(counts, initial=0))
        stages = (Stage(range(*layers), range(index * tp, (index + 1) * tp)) for index, layers in enumerate(bounds))
        return cls(config, tuple(stages), tp if settings.stripe_kv else 1)

    @property
    def degree(self) -> int:
        """The ranks of each stage."""
        return len(self.stages[0].ranks)

    @property
    def size(self) -> int:
        return self.degree * len(self.stages)

    def stage_of(self, rank: int) -> Stage:
        return self.stages[rank // self.degree]

    def stages_for(self, layers: range) -> list[Stage]:
        """Those that run some of these layers, each with only those."""
        return [Stage(shared, stage.ranks) for stage in self.stages if (shared := overlap(stage.layers, layers))]

    def ranks_with(self, layer: int) -> range:
        return next(stage.ranks for stage in self.stages if layer in stage.layers)

    def partition_of(self, rank: int) -> Partition:
        return Partition(rank % self.degree, self.degree)

    def part_of(self, rank: int) -> KVPart:
        layers = self.stage_of(rank).layers
        if self.stripes > 1:
            return KVPart(layers.start, layers.stop, 0, self.config.kv_heads, rank % self.degree, self.stripes)
        heads = self.partition_of(rank).kv_heads(self.config)
        return KVPart(layers.start, layers.stop, heads.start, heads.stop)

    def sources(self) -> dict[int, KVPart]:
        """By rank, parts that make up the node's KV with nothing twice."""
        parts = [self.part_of(rank) for rank in range(self.size)]
        return {rank: part for rank, part in enumerate(parts) if parts.index(part) == rank}


def _layer_counts(depth: int, settings: NodeSettings) -> list[int]:
    if settings.pp > depth:
        raise InvalidArgument(f"the model has {depth} layers, which can't make {settings.pp} pipeline stages")
    if not settings.stage_layers:
        # The first stage has the embeddings and the output head too, so the later ones take what doesn't divide.
        return [(depth + stage) // settings.pp for stage in range(settings.pp)]
    words = settings.stage_layers.replace(",", " ").split()
    counts = [int(word) if word.isdecimal() and len(word) < 9 else 0 for word in words]
    if len(counts) != settings.pp or 0 in counts or sum(counts) != depth:
        raise InvalidArgument(
            f"the stages' layers must be {settings.pp} number(s) that sum to the model's {depth}, "
            f"not {quoted(settings.stage_layers)}"
        )
    return counts
