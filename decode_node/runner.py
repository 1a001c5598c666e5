"""One decode step's arithmetic: the scheduled tokens of every sequence in one forward pass."""

from collections.abc import Sequence
from itertools import accumulate

import numpy
import torch
from torch import Tensor

from decode_node.pool import Pool
from msa_core.engine.sequence import Feed
from msa_core.layers.lora import mixture_of
from msa_core.models.loader import Model


def forward(
    model: Model, pool: Pool, batch: Sequence[Feed], first_positions: Sequence[int], adapters: Sequence[str] = ()
) -> Tensor:
    """Writes the tokens' KV to the pool. Returns the last hidden state of each sequence's last token and its draft's.

    `first_positions` are those of each sequence's first token after its prompt. Positions and slots
    differ, since memory chunks take slots and no positions.
    """
    decoder, fed = model.decoder, [feed.token_ids + feed.draft for feed in batch]
    counts = list(map(len, fed))
    starts = [first + feed.start for first, feed in zip(first_positions, batch, strict=True)]
    positions = [start + i for start, count in zip(starts, counts, strict=True) for i in range(count)]
    hidden, rotation = decoder.embed([token for tokens in fed for token in tokens], positions)

    ends = [[slots + feed.start + count for slots in feed.context] for feed, count in zip(batch, counts, strict=True)]
    lengths = torch.from_numpy(numpy.array(ends, numpy.int32)).T  # [layers, sequences]
    tables = _tables(batch, -(-max(map(max, ends)) // pool.block_size))
    mixture = mixture_of(zip(adapters, counts, strict=False), hidden.device)
    hidden = model.share.group.run(pool.store.step, hidden, rotation, mixture, counts, lengths, tables)
    last = zip(accumulate(counts), batch, strict=True)
    rows = [row for end, feed in last for row in range(end - 1 - len(feed.draft), end)]
    return decoder.states(hidden if len(rows) == len(hidden) else hidden[rows])


def _tables(batch: Sequence[Feed], width: int) -> Tensor:
    """int32 [layers, sequences, width], padded with block 0."""
    tables = numpy.zeros((len(batch[0].tables), len(batch), width), numpy.int32)
    for i, feed in enumerate(batch):
        for layer, table in enumerate(feed.tables):
            tables[layer, i, : len(table)] = table[:width]
    return torch.from_numpy(tables)
