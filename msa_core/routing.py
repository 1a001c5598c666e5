"""The vocabulary of routing, and the merging of its results."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, Self, TypeAlias

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api, node

_METHODS = {api.REDUCE_MAX: "max", api.REDUCE_MEAN: "mean", api.REDUCE_LAST: "last"}
_ALLOWED = {"head": ("max", "mean"), "query": ("max", "mean", "last"), "chunk": ("max", "mean")}


@dataclass(frozen=True)
class Reductions:
    """How products become a passage's score: over heads, then routing tokens, then chunks."""

    head: str = "mean"
    query: str = "max"
    chunk: str = "max"

    def __post_init__(self) -> None:
        for axis, allowed in _ALLOWED.items():
            if (method := getattr(self, axis)) not in allowed:
                raise InvalidArgument(
                    f"the {axis} reduce method must be one of {', '.join(allowed)}, not {quoted(str(method))}"
                )

    @staticmethod
    def methods_in(message: api.Reductions) -> dict[str, str]:
        """By axis, the methods that the message specifies."""
        return {field.name: _METHODS.get(value, str(value)) for field, value in message.ListFields()}

    def overridden_by(self, message: api.Reductions) -> Self:
        return replace(self, **self.methods_in(message))

    def to_proto(self) -> api.Reductions:
        return api.Reductions(**{axis: f"REDUCE_{method.upper()}" for axis, method in vars(self).items()})


class Hit(NamedTuple):
    number: int
    score: float


# What each router layer selected, the best first.
Selections: TypeAlias = Mapping[int, Sequence[Hit]]


def best(rankings: Iterable[Iterable[Hit]], count: int) -> list[Hit]:
    """The top of several rankings. Ties go to the lower number, so sharding doesn't change it."""
    return heapq.nsmallest(count, chain.from_iterable(rankings), key=lambda hit: (-hit.score, hit.number))


def combine_layers(rankings: Sequence[Sequence[Hit]], count: int) -> list[Hit]:
    """Ranks passages by their mean score over the layers.

    A passage that a layer didn't report takes that layer's lowest reported score, its upper bound.
    """
    layers = [(dict(hits), hits[-1].score) for hits in rankings if hits]
    numbers = {hit.number for hits in rankings for hit in hits}

    def mean_score(number: int) -> float:
        return sum(scores.get(number, floor) for scores, floor in layers) / len(layers)

    means = (Hit(number, mean_score(number)) for number in numbers)
    return best([means], count)


def hits_of(selection: api.Selection) -> list[Hit]:
    return [Hit(hit.number, hit.score) for hit in selection.hits]


def selection_of(layer: int, hits: Iterable[Hit]) -> api.Selection:
    return api.Selection(layer=layer, hits=[api.Hit(number=hit.number, score=hit.score) for hit in hits])


def selections_of(routed: api.Round) -> Selections:
    return {selection.layer: hits_of(selection) for selection in routed.selections}


def round_of(selections: Mapping[int, Iterable[Hit]]) -> api.Round:
    return api.Round(selections=[selection_of(layer, selections[layer]) for layer in sorted(selections)])


def pin_selections(prompt: node.Prompt, routed: api.Round) -> None:
    """For a prompt that may be prefilled again: routing again could pick other passages halfway through an answer."""
    if prompt.HasField("memory") and not prompt.memory.given:
        prompt.memory.given.extend(routed.selections)
