"""Runs the model over the KV cache. Every rank has one, and the first rank's leads the others'."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from msa_core.attention.metadata import PagedMetadata
from msa_core.engine.cuda_graphs import CudaGraphs
from msa_core.engine.inputs import EdgeInputs, LayerInputs, ModelInputs
from msa_core.engine.transfers import Copy, Fill, SwapIn, SwapOut, Transfer
from msa_core.kernels.quantization import quantize
from msa_core.kv.cache import KVCache, KVLayout, slots_of
from msa_core.layers.attention import PagedAttention
from msa_core.models.interface import Tokens
from msa_core.models.loader import Model
from msa_core.transport.staging import stage_arrays, unstage_arrays, upload_arrays


class ModelOutput(NamedTuple):
    # [tokens, hidden], after the batch's last layer.
    hidden: Tensor
    edges: EdgeInputs[Tensor]


def kv_layout(model: Model, int8: bool, keeps_states: bool) -> KVLayout:
    """With all heads."""
    config = model.decoder.config
    return KVLayout(
        layers=config.depth,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        dtype=model.decoder.dtype,
        block_size=model.attention.block_size,
        int8=int8,
        state_size=config.hidden_size * keeps_states,
    )


class ModelRunner:
    def __init__(self, model: Model, blocks: int, max_sequences: int, int8: bool, keeps_states: bool) -> None:
        self.model = model
        self.layout = kv_layout(model, int8, keeps_states)
        self.graphs: CudaGraphs | None = None
        self._group = model.group
        self._device = model.decoder.device
        with self._group.together("start_runner", blocks, max_sequences, int8, keeps_states):
            own_heads = self._group.partition.narrow(model.decoder.config).kv_heads
            self.cache = KVCache(replace(self.layout, kv_heads=own_heads), blocks, self._device)
            self._block_tables = torch.zeros(max_sequences, blocks, dtype=torch.int32, device=self._device)
        # Gives each token id itself, and `vocabulary + row` the token that was last sampled for that row.
        self._vocabulary = model.decoder.config.vocabulary
        self.token_table = torch.arange(self._vocabulary + max_sequences, device=self._device)

    def capture_graphs(self) -> None:
        all_layers = range(self.layout.layers)
        longest = self._block_tables.shape[1] * self.layout.block_size

        def run_layers(hidden: Tensor, inputs: LayerInputs[Tensor], has_adapters: bool) -> Tensor:
            attention = PagedAttention(self.model.attention, self.cache, self._metadata(inputs, 1, longest))
            return self.model.decoder.forward(hidden, _tokens(inputs, has_adapters), all_layers, attention)

        self.graphs = CudaGraphs(self.model, run_layers, len(self._block_tables))

    def forward(self, inputs: ModelInputs, on_export: Callable[[int, Tensor], None] | None = None) -> ModelOutput:
        """One upload and no wait. `on_export` gets each layer's exported slots, before that layer attends."""
        with self._group.together("forward", inputs):
            staged, layer_inputs, edges = self._upload(inputs)
            if len(edges.table_places):
                self._block_tables.view(-1).index_copy_(0, edges.table_places.long(), edges.table_values)
            hidden = self._input_states(inputs, edges)
            if inputs.graphed:
                assert self.graphs and staged is not None
                self.cache.settle()
                return ModelOutput(self.graphs.replay(hidden, staged, inputs.has_adapters), edges)

            def export(layer: int) -> None:
                ends = [0, *inputs.export_ends][layer - inputs.first_layer :]
                own = self.cache.layers[layer].flatten(0, 1).index_select(0, edges.export_slots[ends[0] : ends[1]])
                kv = self._group.gather_heads(own, self.layout.kv_heads)
                if on_export:
                    on_export(layer, kv)

            metadata = self._metadata(layer_inputs, inputs.max_query_length, inputs.max_context_length)
            attention = PagedAttention(
                self.model.attention, self.cache, metadata, export if inputs.export_ends else None
            )
            layers = range(inputs.first_layer, inputs.stop_layer)
            hidden = self.model.decoder.forward(hidden, _tokens(layer_inputs, inputs.has_adapters), layers, attention)
            if len(edges.state_writes):
                self.cache.state_rows.index_copy_(0, edges.state_writes.long(), hidden)
            return ModelOutput(hidden, edges)

    def remember(self, token_ids: Tensor, table_rows: Tensor) -> None:
        """Keeps sampled tokens on the device, so that the next step can read them before the host has."""
        self.token_table[self._vocabulary :].index_copy_(0, table_rows.long(), token_ids)

    def states_at(self, slots: numpy.ndarray, cached: bool) -> Tensor:
        """The hidden states of a prompt that waits at a router layer. Those at its first are the `cached` ones."""
        [index] = upload_arrays([slots], self._device)
        return self.cache.states[0 if cached else 1].flatten(0, 1).index_select(0, index)

    def transfer(self, transfer: Transfer) -> None:
        match transfer:
            case Fill(layer, kv, memory_slots, memory_blocks, token_blocks):
                memory = slots_of(memory_blocks, self.layout.block_size, 0, memory_slots)
                tokens = slots_of(token_blocks, self.layout.block_size, 0, len(kv) - memory_slots)
                stored = quantize(kv) if self.layout.int8 and kv.dtype != torch.int8 else kv
                self.fill(layer, numpy.concatenate([memory, tokens]), stored)
            case Copy(sources, targets):
                with self._group.together("copy", sources, targets):
                    self.cache.copy(sources, targets)
            case SwapOut(owner, blocks):
                with self._group.together("swap_out", owner, blocks):
                    self.cache.swap_out(owner, blocks)
            case SwapIn(owner, places, blocks):
                with self._group.together("swap_in", owner, places, blocks):
                    self.cache.swap_in(owner, places, blocks)

    def fill(self, layer: int, slots: numpy.ndarray, kv: Tensor | None) -> None:
        """Only the first rank has `kv`, with all heads."""
        with self._group.together("fill", layer, slots):
            if self._group.size > 1:
                own = self.cache.kv.new_empty(len(slots), *self.cache.layout.slot_shape)
                kv = self._group.scatter_heads(kv, own, self.layout.kv_heads)
            assert kv is not None
            self.cache.fill(layer, slots, kv)

    def read_blocks(self, blocks: list[int], layers: int) -> tuple[Tensor, Tensor]:
        """As `KVCache.read_blocks`, with all heads."""
        with self._group.together("read_blocks", blocks, layers):
            kv, states = self.cache.read_blocks(blocks, layers)
            return self._group.gather_heads(kv, self.layout.kv_heads), states

    def write_states(self, blocks: list[int], states: Tensor | None) -> None:
        """Only the first rank has `states`."""
        with self._group.together("write_states", blocks):
            own = self.cache.states.new_empty(len(blocks), *self.cache.states.shape[2:])
            self.cache.write_states(blocks, self._group.broadcast(own if states is None else own.copy_(states)))

    def _upload(self, inputs: ModelInputs) -> tuple[Tensor | None, LayerInputs[Tensor], EdgeInputs[Tensor]]:
        arrays = [*inputs.layers, *inputs.edges]
        if self._device.type == "cpu":
            staged, tensors = None, upload_arrays(arrays, self._device)
        else:
            staged = stage_arrays(arrays).to(self._device, non_blocking=True)
            tensors = unstage_arrays(staged, arrays)
        split = len(inputs.layers)
        return staged, LayerInputs(*tensors[:split]), EdgeInputs(*tensors[split:])

    def _input_states(self, inputs: ModelInputs, edges: EdgeInputs[Tensor]) -> Tensor:
        if inputs.first_layer:
            return self.cache.state_rows.index_select(0, edges.state_reads)
        if not self._group.leads:
            return self._group.broadcast(self.model.empty_hidden(len(edges.token_ids)))
        token_ids = self.token_table.index_select(0, edges.token_ids)
        return self._group.broadcast(self.model.decoder.embeddings.index_select(0, token_ids))

    def _metadata(self, inputs: LayerInputs[Tensor], max_query_length: int, max_context_length: int) -> PagedMetadata:
        return PagedMetadata(
            slots=inputs.slots,
            query_starts=inputs.query_starts,
            table_rows=inputs.table_rows,
            token_starts=inputs.token_starts,
            token_lengths=inputs.token_lengths,
            memory_lengths=inputs.memory_lengths,
            block_tables=self._block_tables,
            max_query_length=max_query_length,
            max_context_length=max_context_length,
        )


def _tokens(inputs: LayerInputs[Tensor], has_adapters: bool) -> Tokens:
    return Tokens(inputs.positions, inputs.adapter_ids if has_adapters else None)
