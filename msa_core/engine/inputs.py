"""Turns a scheduled batch into the arrays of a forward pass, once for all layers. numpy only."""

from typing import Generic, NamedTuple, TypeVar

import numpy

from msa_core.engine.kv_cache_manager import CacheConfig
from msa_core.engine.scheduler import Run
from msa_core.engine.sequence import BlockTable, Sequence, Status
from msa_core.layers.lora import NO_ADAPTER

# numpy's on the host, and tensors on the device. All are int32.
Array = TypeVar("Array")
S = TypeVar("S", bound=Sequence)

_NONE = numpy.empty(0, numpy.int32)


class LayerInputs(NamedTuple, Generic[Array]):
    """What the layers read, and so what a CUDA graph keeps in place. `PagedMetadata` describes most of them."""

    positions: Array
    adapter_ids: Array
    slots: Array
    query_starts: Array
    table_rows: Array
    token_starts: Array
    token_lengths: Array
    memory_lengths: Array


class EdgeInputs(NamedTuple, Generic[Array]):
    """What is read before the first layer and after the last."""

    # The id `vocabulary + row` stands for the token that was last sampled for that row of the block tables.
    token_ids: Array
    # Changes to the block tables, taken as one flat array.
    table_places: Array
    table_values: Array
    # Rows of `KVCache.state_rows`, for a batch that doesn't begin at the first layer, or end at the last.
    state_reads: Array
    state_writes: Array
    # The tokens after which one is sampled, and their rows of the block tables.
    sampled_tokens: Array
    sampled_rows: Array


class ModelInputs(NamedTuple):
    first_layer: int
    stop_layer: int
    layers: LayerInputs[numpy.ndarray]
    edges: EdgeInputs[numpy.ndarray]
    max_query_length: int
    max_context_length: int
    has_adapters: bool
    # It has been padded to the size of a captured graph.
    graphed: bool


class InputBuilder:
    """Keeps a copy of the device's block tables, and sends only what has changed."""

    def __init__(self, config: CacheConfig, vocabulary: int) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._tables = numpy.zeros((config.max_sequences, config.blocks), numpy.int32)
        self._memory_lengths = numpy.zeros((config.max_sequences, config.layers), numpy.int32)

    def build(self, layers: range, runs: list[Run[S]], graph_size: int = 0) -> ModelInputs:
        """With `graph_size`, every token attends as a run of its own."""
        size = self._config.block_size
        token_ids, columns, sampled = self._read(runs, layers.stop == self._config.layers)
        places, values = self._sync_tables(runs)

        # From here on each array has an entry for each token.
        counts = columns[0]
        _, first, rows, prefix, gap, memory_blocks, adapter_ids, lower_layers = columns.repeat(counts, 1)
        index = first + numpy.arange(len(token_ids), dtype=numpy.int32)  # Within its sequence.
        slots = self._tables[rows, memory_blocks + index // size] * size + index % size
        after_prefix = index >= prefix

        # The prefix sees no memory, so it attends as a run of its own.
        ends_run = (index + 1 == prefix) & (memory_blocks > 0) | bool(graph_size)
        ends_run[counts.cumsum() - 1] = True
        last = ends_run.nonzero()[0].astype(numpy.int32)
        layer_inputs = LayerInputs(
            positions=index + gap * after_prefix,
            adapter_ids=adapter_ids,
            slots=slots,
            query_starts=numpy.concatenate([[0], last + 1], dtype=numpy.int32),
            table_rows=rows[last],
            token_starts=memory_blocks[last] * size,
            token_lengths=index[last] + 1,
            memory_lengths=self._memory_lengths[rows[last]].T * after_prefix[last],
        )

        def state_rows(layer: int) -> numpy.ndarray:
            if layer in (0, self._config.layers):
                return _NONE
            return numpy.asarray(slots + self._config.blocks * size * (lower_layers != layer), numpy.int32)

        edges = EdgeInputs(
            token_ids=numpy.array(token_ids, numpy.int32),
            table_places=places,
            table_values=values,
            state_reads=state_rows(layers.start),
            state_writes=state_rows(layers.stop),
            sampled_tokens=sampled,
            sampled_rows=rows[sampled],
        )
        return ModelInputs(
            layers.start,
            layers.stop,
            padded(layer_inputs, graph_size) if graph_size else layer_inputs,
            edges,
            max_query_length=int(numpy.diff(layer_inputs.query_starts).max()),
            max_context_length=int((layer_inputs.token_starts + layer_inputs.token_lengths).max()),
            has_adapters=bool((columns[6] != NO_ADAPTER).any()),
            graphed=bool(graph_size),
        )

    def _read(self, runs: list[Run[S]], samples: bool) -> tuple[list[int], numpy.ndarray, numpy.ndarray]:
        """The tokens, a column of numbers for each run, and the tokens after which one is sampled."""
        token_ids: list[int] = []
        columns = []
        sampled: list[int] = []
        for run in runs:
            sequence = run.sequence
            table, prompt = sequence.blocks, sequence.prompt
            offset = len(token_ids)
            token_ids += sequence.tokens[run.start : run.start + run.count]
            if len(token_ids) < offset + run.count:
                token_ids.append(self._vocabulary + table.row)
            if samples and run.completes:
                sampled += range(len(token_ids) - 1, len(token_ids) + len(run.draft))
            token_ids += run.draft
            columns.append(
                (
                    len(token_ids) - offset,
                    run.start - offset,
                    table.row,
                    prompt.prefix_tokens,
                    prompt.position_gap,
                    len(table.memory_blocks),
                    prompt.adapter_id,
                    sequence.keys.lower_layers,
                )
            )
        return token_ids, numpy.array(columns, numpy.int32).T, numpy.array(sampled, numpy.int32)

    def _sync_tables(self, runs: list[Run[S]]) -> tuple[numpy.ndarray, numpy.ndarray]:
        places: list[int] = []
        values: list[int] = []
        for run in runs:
            table = run.sequence.blocks
            if not table.uploaded or run.sequence.status is Status.PREFILLING:
                self._memory_lengths[table.row] = table.memory_lengths
            if new := _not_uploaded(table):
                first = table.row * self._config.blocks + table.uploaded
                places += range(first, first + len(new))
                values += new
                table.uploaded += len(new)
        self._tables.reshape(-1)[places] = values
        return numpy.array(places, numpy.int32), numpy.array(values, numpy.int32)


def padded(inputs: LayerInputs[numpy.ndarray], size: int) -> LayerInputs[numpy.ndarray]:
    """Adds runs of one token that write nothing and see nothing, up to `size`."""

    def pad(array: numpy.ndarray, value: int = 0) -> numpy.ndarray:
        whole = numpy.full((*array.shape[:-1], size), value, numpy.int32)
        whole[..., : array.shape[-1]] = array
        return whole

    return LayerInputs(
        positions=pad(inputs.positions),
        adapter_ids=pad(inputs.adapter_ids, NO_ADAPTER),
        slots=pad(inputs.slots, -1),
        query_starts=numpy.arange(size + 1, dtype=numpy.int32),
        table_rows=pad(inputs.table_rows),
        token_starts=pad(inputs.token_starts),
        token_lengths=pad(inputs.token_lengths),
        memory_lengths=pad(inputs.memory_lengths),
    )


def only_padding(layers: int, size: int) -> LayerInputs[numpy.ndarray]:
    return padded(LayerInputs(_NONE, _NONE, _NONE, _NONE, _NONE, _NONE, _NONE, _NONE.reshape(layers, 0)), size)


def _not_uploaded(table: BlockTable) -> list[int]:
    beyond_memory = max(0, table.uploaded - len(table.memory_blocks))
    return table.memory_blocks[table.uploaded :] + table.token_blocks[beyond_memory:]
