"""A request's routing settings: as it gave them, and with a bank's defaults filled in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msa_core.errors import InvalidArgument
from msa_core.routing import Reductions
from msa_server import limits


@dataclass(frozen=True)
class GivenSelections:
    """Passage numbers that take the place of routing."""

    # For every router layer that `by_layer` doesn't name.
    numbers: Sequence[int]
    by_layer: Mapping[int, Sequence[int]]

    def at(self, layers: Sequence[int]) -> dict[int, list[int]]:
        if strangers := set(self.by_layer) - set(layers):
            raise InvalidArgument(f"layer {min(strangers)} doesn't route; the router layers are {list(layers)}")
        given = {}
        for layer in layers:
            numbers = self.by_layer.get(layer, self.numbers)
            limits.require_between("the size of a selection", len(numbers), 0, limits.TOP_K)
            given[layer] = list(dict.fromkeys(numbers))
        return given


@dataclass(frozen=True)
class AskedRouting:
    """None leaves a setting to the bank's strategy."""

    top_k: int | None = None
    # By axis.
    reductions: Mapping[str, str] = field(default_factory=dict)
    selections: GivenSelections | None = None
    allow_partial: bool = False
    rerank: bool | None = None
    min_relevance: float | None = None
    highlight: bool | None = None
    half_life_seconds: float | None = None

    def __post_init__(self) -> None:
        if self.top_k is not None:
            limits.require_between("top_k", self.top_k, 1, limits.TOP_K)
        if self.half_life_seconds is not None and not self.half_life_seconds > 0:
            raise InvalidArgument(f"a half-life must be above 0 s, not {self.half_life_seconds:g}")
        if self.min_relevance is not None and not 0 <= self.min_relevance <= 1:
            raise InvalidArgument(f"min_relevance must be between 0 and 1, not {self.min_relevance:g}")


@dataclass(frozen=True)
class Routing:
    top_k: int
    reductions: Reductions
    # Empty positions between the prefix and the prompt.
    position_gap: int = 0
    rerank: bool = False
    highlight: bool = False
