"""A key table with its stored keys in memory, and the plain formula that it must agree with."""

import itertools

import torch

from memory_node.search.changes import Addition
from memory_node.search.key_table import KeyTable
from memory_node.search.keys import Keys
from msa_core.routing import Reductions

METHODS = [Reductions(*m) for m in itertools.product(("max", "mean"), ("max", "mean", "last"), ("max", "mean"))]
_REDUCE = {"max": lambda x: x.amax(0), "mean": lambda x: x.mean(0), "last": lambda x: x[-1]}


def unfolded_score(q, keys, how):
    products = torch.einsum("tghd,chd->ghtc", q, keys.float()).flatten(0, 1)
    return _REDUCE[how.chunk](_REDUCE[how.query](_REDUCE[how.head](products))).item()


class Table(KeyTable):
    def __init__(self, rounded=True, device="cpu", **options):
        super().__init__(torch.device(device), self.read, **options)
        self.convert, self.stored, self.reads = Keys.rounded if rounded else Keys.full, {}, 0

    def put(self, passages, first=0, version=1):
        self.stored.update(enumerate(passages, first))
        additions = [Addition(number, version, len(keys)) for number, keys in enumerate(passages, first)]
        self.add(additions, self.convert(torch.cat(list(passages))[None]))
        return self

    def read(self, layer, numbers):
        self.reads += len(numbers)
        return [self.stored[number] for number in numbers]
