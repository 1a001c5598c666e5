"""Runs the model over the KV cache. Every rank has one, and the first rank's leads the others'."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from msa_core.attention.metadata import PagedMetadata
from msa_core.distributed.exchange import gather_kv, scatter_kv
from msa_core.engine.cuda_graphs import CudaGraphs
from msa_core.engine.inputs import EdgeInputs, LayerInputs, ModelInputs
from msa_core.engine.request import Embedded
from msa_core.engine.transfers import Copy, Fill, Fold, SwapIn, SwapOut, Transfer
from msa_core.handoff.exporter import Export, Exporter
from msa_core.kernels.quantization import quantize
from msa_core.kv.cache import KVCache, KVLayout, slots_of
from msa_core.kv.window import Window
from msa_core.layers.attention import PagedAttention, StripedAttention
from msa_core.models.interface import Attention, Tokens
from msa_core.models.loader import Model
from msa_core.transport.staging import stage_arrays, unstage_arrays, upload_arrays


class ModelOutput(NamedTuple):
    # [tokens, hidden], after the batch's last layer.
    hidden: Tensor
    edges: EdgeInputs[Tensor]
    # What the layers were run with, unless a CUDA graph ran them.
    context: tuple[Tokens, Attention] | None = None


def kv_layout(model: Model, int8: bool, keeps_states: bool) -> KVLayout:
    """The whole node's. A striped block has the attention's block on each rank."""
    config = model.decoder.config
    return KVLayout(
        layers=config.depth,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        dtype=model.decoder.dtype,
        block_size=model.attention.block_size * model.group.mesh.stripes,
        int8=int8,
        state_size=config.hidden_size * keeps_states,
        window=Window.of(config.general.windows) if config.general else None,
    )


class ModelRunner:
    def __init__(self, model: Model, blocks: int, max_sequences: int, int8: bool, keeps_states: bool) -> None:
        self.model = model
        self.layout = kv_layout(model, int8, keeps_states)
        self.graphs: CudaGraphs | None = None
        # Set in a node that sends KV to others.
        self.exporter: Exporter | None = None
        self._group = model.group
        self._device = model.decoder.device
        with self._group.together("start_runner", blocks, max_sequences, int8, keeps_states):
            # Only the first rank keeps hidden states.
            layout = replace(self.layout, state_size=self.layout.state_size * self._group.leads)
            self.cache = KVCache(layout, self._group.mesh.part_of(self._group.rank), blocks, self._device)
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

    def forward(
        self, inputs: ModelInputs, exports: Sequence[Export] = (), images: Sequence[Embedded] = ()
    ) -> ModelOutput:
        """One upload and no wait. The `exports` get each layer's KV, before that layer attends."""
        with self._group.together("forward", inputs, exports):
            staged, layer_inputs, edges = self._upload(inputs)
            if len(edges.table_places):
                self._block_tables.view(-1).index_copy_(0, edges.table_places.long(), edges.table_values)
            hidden = self._input_states(inputs, edges)
            for rows, embeddings in images:
                hidden[torch.from_numpy(rows).to(self._device)] = embeddings
            if inputs.graphed:
                assert self.graphs and staged is not None
                self.cache.settle()
                return ModelOutput(self.graphs.replay(hidden, staged, inputs.has_adapters), edges)

            metadata = self._metadata(layer_inputs, inputs.max_query_length, inputs.max_context_length)
            attention = self._attention(metadata, exports)
            tokens = _tokens(layer_inputs, inputs.has_adapters)

            def run(hidden: Tensor, layers: range) -> Tensor:
                return self.model.decoder.forward(hidden, tokens, layers, attention)

            hidden = self._group.pipeline(hidden, range(inputs.first_layer, inputs.stop_layer), run)
            if len(edges.state_writes) and self._group.leads:
                self.cache.state_rows.index_copy_(0, edges.state_writes.long(), hidden)
            return ModelOutput(hidden, edges, (tokens, attention))

    def remember(self, token_ids: Tensor, table_rows: Tensor) -> None:
        """Keeps sampled tokens on the device, so that the next step can read them before the host has."""
        self.token_table[self._vocabulary :].index_copy_(0, table_rows.long(), token_ids)

    def states_at(self, slots: numpy.ndarray, cached: bool) -> Tensor:
        """The hidden states of a prompt that waits at a router layer. Those at its first are the `cached` ones."""
        [index] = upload_arrays([slots], self._device)
        return self.cache.states[0 if cached else 1].flatten(0, 1).index_select(0, index)

    def transfer(self, transfer: Transfer) -> None:
        match transfer:
            case Fill(layer, kv, blocks):
                slots = slots_of(blocks, self.layout.block_size, 0, len(kv))
                self.fill(layer, slots, quantize(kv) if self.layout.int8 else kv)
            case Copy(sources, targets):
                with self._group.together("copy", sources, targets):
                    self.cache.copy(sources, targets)
            case Fold(sources, target):  # Only on the general path, which has one rank.
                self.cache.fold(sources, target)
            case SwapOut(owner, blocks):
                with self._group.together("swap_out", owner, blocks):
                    self.cache.swap_out(owner, blocks)
            case SwapIn(owner, places, blocks):
                with self._group.together("swap_in", owner, places, blocks):
                    self.cache.swap_in(owner, places, blocks)

    def fill(self, layer: int, slots: numpy.ndarray, kv: Tensor | None) -> None:
        """Only the first rank has `kv`, with all heads."""
        with self._group.together("fill", layer, slots):
            scatter_kv(self._group, self.cache, layer, slots, kv)

    def read_blocks(self, blocks: list[int], layers: int) -> Tensor:
        """A copy of their first so many layers, with all heads: [layers, blocks, block size, ...]."""
        with self._group.together("read_blocks", blocks, layers):
            size = self.layout.block_size
            slots = slots_of(blocks, size, 0, len(blocks) * size)
            kv = [gather_kv(self._group, self.cache, layer, slots) for layer in range(layers)]
            return torch.stack(kv).view(layers, len(blocks), size, *self.layout.slot_shape)

    def _attention(self, metadata: PagedMetadata, exports: Sequence[Export]) -> Attention:
        on_stored = partial(self.exporter.send, exports) if self.exporter and exports else None
        paged = PagedAttention(self.model.attention, self.cache, metadata, on_stored)
        return StripedAttention(paged, self._group) if self.cache.part.stripes > 1 else paged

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
        if not self._group.leads:
            return self.model.empty_hidden(len(edges.token_ids))
        if inputs.first_layer:
            return self.cache.state_rows.index_select(0, edges.state_reads)
        return self.model.decoder.embed(self.token_table.index_select(0, edges.token_ids))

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
