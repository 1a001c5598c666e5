"""How the paged kernels are told of a batch's runs, and how they read one."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Runs(NamedTuple):
    """`PagedMetadata`'s tensors at one layer, in the order that the kernels take them."""

    query_starts: Tensor
    table_rows: Tensor
    token_starts: Tensor
    token_lengths: Tensor
    memory_lengths: Tensor
    block_tables: Tensor


@triton.jit
def read_run(run, table_rows, token_starts, token_lengths, memory_lengths, block_tables, table_stride):
    """The run's row of the tables, its memory length, where its tokens start, and its keys in all: 0 for padding."""
    table = block_tables + tl.load(table_rows + run).to(tl.int64) * table_stride
    memory_length = tl.load(memory_lengths + run)
    token_length = tl.load(token_lengths + run)
    length = tl.where(token_length > 0, memory_length + token_length, 0)
    return table, memory_length, tl.load(token_starts + run), length
