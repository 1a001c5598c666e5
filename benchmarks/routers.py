"""A router for benchmarks that run no gateway."""

from collections.abc import Sequence

from msa_core.models.loader import Model
from prefill_node.adapting.sample import Sample
from prefill_node.adapting.whitening import fit
from prefill_node.encoding.encoder import go_on
from prefill_node.routing.router import AdaptedRouter


def fitted_router(model: Model, layers: Sequence[int], passages: Sequence[Sequence[int]]) -> AdaptedRouter:
    """One head as wide as the model, fitted without questions."""
    sample, width = Sample(model, layers, go_on), model.checkpoint.hidden_size
    sample.read_passages(passages, counted=True)
    return AdaptedRouter({layer: fit(sample, layer, len(passages), [], 1, width) for layer in layers})
