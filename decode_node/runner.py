"""One decode step's arithmetic: the scheduled tokens of every sequence in one forward pass."""

from collections.abc import Sequence
from itertools import accumulate

import numpy
import numpy.typing
import torch
from torch import Tensor

from decode_node.pool import Pool
from msa_core.model.loader import Model
from msa_core.sequence import Work


def forward(model: Model, pool: Pool, batch: Sequence[Work], first_positions: Sequence[int]) -> Tensor:
    """Writes the tokens' KV to the pool. Returns one row of logits per sequence.

    `first_positions` are those of each sequence's first token after its prompt. Positions and slots
    differ, since memory chunks take slots and no positions.
    """
    decoder = model.decoder
    query_lengths = [len(work.token_ids) for work in batch]
    owners = numpy.repeat(numpy.arange(len(batch)), query_lengths)
    offsets = numpy.concatenate([work.start + numpy.arange(len(work.token_ids)) for work in batch])

    contexts = numpy.array([work.context for work in batch]).T  # [layers, sequences]
    key_lengths = contexts + [work.start + len(work.token_ids) for work in batch]
    tables = _tables(batch, -(-int(key_lengths.max()) // pool.block_size))
    block, within = numpy.divmod(contexts[:, owners] + offsets, pool.block_size)  # [layers, tokens]
    slots = tables[numpy.arange(len(tables))[:, None], owners, block].astype(numpy.int64) * pool.block_size + within

    hidden, rotation = decoder.embed(
        [token for work in batch for token in work.token_ids], (numpy.array(first_positions)[owners] + offsets).tolist()
    )
    per_layer = (torch.from_numpy(slots).to(decoder.device), torch.from_numpy(tables).to(decoder.device))
    for layer, layer_slots, layer_tables, lengths in zip(decoder.layers, *per_layer, key_lengths.tolist(), strict=True):
        projection = layer.project(hidden, rotation)
        pool.write(layer_slots, projection.kv)
        attended = pool.attend(projection.q, layer_tables, query_lengths, lengths)
        hidden = layer.finish(hidden, attended)
    return decoder.logits(hidden[[end - 1 for end in accumulate(query_lengths)]])


def _tables(batch: Sequence[Work], width: int) -> numpy.typing.NDArray[numpy.int32]:
    """[layers, sequences, width], padded with block 0."""
    tables = numpy.zeros((len(batch[0].tables), len(batch), width), numpy.int32)
    for i, work in enumerate(batch):
        for layer, table in enumerate(work.tables):
            tables[layer, i, : len(table)] = table[:width]
    return tables
