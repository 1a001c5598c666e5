"""CUDA graphs of a decode step's layers, by batch size. Python launches kernels slower than a GPU runs them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from msa_core.engine.inputs import LayerInputs, only_padding
from msa_core.models.loader import Model
from msa_core.transport.staging import stage_arrays, unstage_arrays

# Takes the hidden states, the layers' inputs, and whether any row has an adapter.
RunLayers: TypeAlias = Callable[[Tensor, LayerInputs[Tensor], bool], Tensor]


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    # What it reads and writes, at fixed addresses.
    inputs: Tensor
    hidden: Tensor
    output: Tensor


class CudaGraphs:
    def __init__(self, model: Model, run_layers: RunLayers, max_sequences: int) -> None:
        self._sizes = batch_sizes(max_sequences)
        self._graphs: dict[tuple[int, bool], _Graph] = {}
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):  # The smaller ones then fit in the memory of the largest.
            for has_adapters in {False, bool(model.adapters)}:
                self._graphs[size, has_adapters] = _capture(model, run_layers, size, has_adapters, pool)

    def size_for(self, tokens: int) -> int:
        """0 if they are too many for any graph."""
        return next((size for size in self._sizes if size >= tokens), 0)

    def replay(self, hidden: Tensor, staged: Tensor, has_adapters: bool) -> Tensor:
        """`staged` begins with the padded `LayerInputs`. The result lasts until the next replay."""
        captured = self._graphs[self.size_for(len(hidden)), has_adapters]
        captured.inputs.copy_(staged[: len(captured.inputs)])
        captured.hidden[: len(hidden)] = hidden
        captured.hidden[len(hidden) :] = 0  # The layers add to it in place, so padding would grow without bound.
        captured.graph.replay()
        return captured.output[: len(hidden)]


def batch_sizes(max_sequences: int) -> list[int]:
    """Up to the first that holds a full batch, and at least to 16, for a lone sequence's draft."""
    sizes = [1, 2, 4, 8, 16]
    while sizes[-1] < max_sequences:
        sizes.append(sizes[-1] + (16 if sizes[-1] < 64 else 32))
    return sizes


def _capture(model: Model, run_layers: RunLayers, size: int, has_adapters: bool, pool: object) -> _Graph:
    arrays = only_padding(model.checkpoint.depth, size)
    inputs = stage_arrays(arrays).to(model.decoder.device)
    tensors = LayerInputs(*unstage_arrays(inputs, arrays))
    hidden = model.empty_hidden(size).zero_()
    run_layers(hidden, tensors, has_adapters)  # Kernels can't be compiled during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):  # type: ignore[arg-type]
        output = run_layers(hidden, tensors, has_adapters)
    return _Graph(graph, inputs, hidden, output)
