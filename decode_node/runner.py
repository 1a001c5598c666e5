"""One decode step's arithmetic: the scheduled tokens of every sequence in one forward pass."""

from collections.abc import Sequence
from itertools import accumulate

import numpy
import torch
from torch import Tensor

from decode_node.pool import Pool
from msa_core.attention.compiled import MAX_QUERIES, CompiledAttention, Sequences
from msa_core.model.loader import Model
from msa_core.model.rope import Rotation
from msa_core.sequence import Work


def forward(model: Model, pool: Pool, batch: Sequence[Work], first_positions: Sequence[int]) -> Tensor:
    """Writes the tokens' KV to the pool. Returns a row of logits for each sequence's last token and for its draft's.

    `first_positions` are those of each sequence's first token after its prompt. Positions and slots
    differ, since memory chunks take slots and no positions.
    """
    decoder, fed = model.decoder, [work.token_ids + work.draft for work in batch]
    counts = list(map(len, fed))
    starts = [first + work.start for first, work in zip(first_positions, batch, strict=True)]
    positions = [start + i for start, count in zip(starts, counts, strict=True) for i in range(count)]
    hidden, rotation = decoder.embed([token for tokens in fed for token in tokens], positions)

    ends = [[slots + work.start + count for slots in work.context] for work, count in zip(batch, counts, strict=True)]
    lengths = torch.from_numpy(numpy.array(ends, numpy.int32)).T  # [layers, sequences]
    tables = _tables(batch, -(-max(map(max, ends)) // pool.block_size))
    if decoder.stack and isinstance(model.attention, CompiledAttention) and max(counts) <= MAX_QUERIES:
        decoder.stack.step(hidden, rotation, pool.blocks, Sequences(counts, lengths, tables))
    else:
        hidden = _by_layer(model, pool, hidden, rotation, counts, lengths, tables)
    last = zip(accumulate(counts), batch, strict=True)
    rows = [row for end, work in last for row in range(end - 1 - len(work.draft), end)]
    return decoder.logits(hidden if len(rows) == len(hidden) else hidden[rows])


def _by_layer(
    model: Model, pool: Pool, hidden: Tensor, rotation: Rotation, counts: list[int], lengths: Tensor, tables: Tensor
) -> Tensor:
    owners = torch.tensor([i for i, count in enumerate(counts) for _ in range(count)])
    places = lengths[:, owners] + torch.tensor([i for count in counts for i in range(-count, 0)])  # [layers, tokens]
    blocks = tables[torch.arange(len(tables))[:, None], owners, places // pool.block_size]
    slots = blocks.long() * pool.block_size + places % pool.block_size
    per_layer = (slots.to(hidden.device), tables.to(hidden.device), lengths.tolist())
    for layer, layer_slots, layer_tables, key_lengths in zip(model.decoder.layers, *per_layer, strict=True):
        projection = layer.project(hidden, rotation)
        pool.write(layer_slots, projection.kv)
        attended = model.attention.paged(projection.q, pool.blocks, layer_tables, counts, key_lengths)
        hidden = layer.finish(hidden, attended)
    return hidden


def _tables(batch: Sequence[Work], width: int) -> Tensor:
    """int32 [layers, sequences, width], padded with block 0."""
    tables = numpy.zeros((len(batch[0].tables), len(batch), width), numpy.int32)
    for i, work in enumerate(batch):
        for layer, table in enumerate(work.tables):
            tables[layer, i, : len(table)] = table[:width]
    return torch.from_numpy(tables)
