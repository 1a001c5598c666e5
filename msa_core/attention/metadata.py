"""What attention needs to know about a step's batch. It is built once a step, and every layer reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Run(NamedTuple):
    """One run of a batch, as numbers on the host."""

    query_start: int
    query_end: int
    table_row: int
    token_start: int
    token_length: int

    @property
    def query_length(self) -> int:
        return self.query_end - self.query_start


@dataclass(frozen=True, eq=False)
class PagedMetadata:
    """A batch over the paged KV cache. Its tensors are int32, contiguous, and on the device.

    A run is consecutive tokens of one sequence. A sequence has one row of `block_tables`, which lists its memory
    blocks and then its token blocks. Several runs may share a row.

    The `host_` properties wait for the device and keep what they fetch. A back end that isn't capturable uses them,
    so it needs a new object each step.
    """

    # [tokens]: where each token's KV is written, as block * block size + offset. -1 is padding, and isn't written.
    slots: Tensor
    # [runs + 1]: where each run begins among the tokens.
    query_starts: Tensor
    # [runs]
    table_rows: Tensor
    # [runs]: the slot, counted along the table's row, at which token slots begin. A multiple of the block size.
    token_starts: Tensor
    # [runs]: the token slots that a run's last query sees. Its queries are the last of them. A padding run has 0.
    token_lengths: Tensor
    # [layers, runs]: the memory slots, from the start of the row, that all of a run's queries see.
    memory_lengths: Tensor
    # [rows, width]: too wide to copy. Unused entries hold some valid block.
    block_tables: Tensor
    max_query_length: int
    # A bound on any run's memory and token slots together. In a CUDA graph it is the largest possible.
    max_context_length: int

    @cached_property
    def host_runs(self) -> list[Run]:
        columns = (self.query_starts[:-1], self.query_starts[1:], self.table_rows, self.token_starts)
        return [Run(*fields) for fields in torch.stack([*columns, self.token_lengths], 1).tolist()]

    @cached_property
    def host_memory_lengths(self) -> list[tuple[int, ...]]:
        return [tuple(lengths) for lengths in self.memory_lengths.tolist()]


@dataclass(frozen=True, eq=False)
class PackedMetadata:
    """Whole sequences end to end, with no cache. Each attends causally, and to itself alone."""

    # [sequences + 1], int32, on the device.
    starts: Tensor
    lengths: Sequence[int]
