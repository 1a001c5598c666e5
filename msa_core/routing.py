"""The vocabulary of routing, and the merging of its results."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import NamedTuple, Self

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

    def overridden_by(self, message: api.Reductions) -> Self:
        given = {axis: value for axis in _ALLOWED if (value := getattr(message, axis))}
        return type(self)(**vars(self) | {axis: _METHODS.get(v, str(v)) for axis, v in given.items()})

    def to_proto(self) -> api.Reductions:
        return api.Reductions(**{axis: f"REDUCE_{method.upper()}" for axis, method in vars(self).items()})


class Hit(NamedTuple):
    number: int
    score: float


def best(rankings: Iterable[Iterable[Hit]], count: int) -> list[Hit]:
    """The top of several rankings. Ties go to the lower number, so sharding doesn't change it."""
    return heapq.nsmallest(count, chain.from_iterable(rankings), key=lambda hit: (-hit.score, hit.number))


def combine_layers(rankings: Sequence[Sequence[Hit]], count: int, weights: Iterable[float] = ()) -> list[Hit]:
    """Ranks passages by their mean score over the layers.

    A passage that a layer didn't report takes that layer's lowest reported score, its upper bound.
    """
    weighted = zip(rankings, chain(weights, repeat(1.0)), strict=False)
    layers = [(dict(hits), hits[-1].score, weight) for hits, weight in weighted if hits]
    numbers, total = {number for scores, *_ in layers for number in scores}, sum(weight for *_, weight in layers)
    means = (Hit(n, sum(scores.get(n, floor) * weight for scores, floor, weight in layers) / total) for n in numbers)
    return best([means], count)


def hits_of(selection: api.Selection) -> list[Hit]:
    return [Hit(hit.number, hit.score) for hit in selection.hits]


def selection_of(layer: int, hits: Iterable[Hit]) -> api.Selection:
    return api.Selection(layer=layer, hits=[api.Hit(number=hit.number, score=hit.score) for hit in hits])


def round_of(selections: Mapping[int, Iterable[Hit]]) -> api.Round:
    return api.Round(selections=[selection_of(layer, selections[layer]) for layer in sorted(selections)])


def pin_selections(prompt: node.Prompt, routed: api.Round) -> None:
    """For a prompt that may be prefilled again: routing again could pick other passages halfway through an answer."""
    if prompt.HasField("memory") and not prompt.memory.given:
        prompt.memory.given.extend(routed.selections)
