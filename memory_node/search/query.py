"""A routing query, as a shard gets it and as the kernels take it."""

from dataclasses import dataclass
from functools import cached_property

import numpy
import torch
from torch import Tensor

from memory_node.search.sign_index import votes_of
from msa_core.routing import Reductions


@dataclass(frozen=True)
class Query:
    # [tokens, group, heads, head size], already scaled. With `last`, only the last token was sent. With head
    # `mean`, its sender has divided by the number of query heads.
    vectors: Tensor
    version: int
    top_k: int
    reductions: Reductions
    # A bit per passage number. Those past its end aren't allowed.
    allowed: bytes | None = None


class Probe:
    """A query as the kernels take it, wherever its vectors are."""

    def __init__(self, query: Query, dtype: torch.dtype = torch.float32) -> None:
        self.query = query
        self.vectors = query.vectors.to(dtype)
        # The mean over heads is then part of one product, of each of `rows` with a whole key.
        self.folded = query.reductions.head == "mean"
        has_groups_to_sum = self.folded and self.vectors.shape[1] > 1
        self.rows = (self.vectors.sum(1) if has_groups_to_sum else self.vectors.flatten(0, 1)).flatten(1)
        self.mean_of_tokens = query.reductions.query == "mean"
        self.mean_of_chunks = query.reductions.chunk == "mean"

    @cached_property
    def reach(self) -> float:
        """A score is off by at most this times its key's error."""
        return float(torch.linalg.vector_norm(self.rows, dim=1).max())

    @cached_property
    def votes(self) -> numpy.ndarray:
        return votes_of(self.rows.numpy())
