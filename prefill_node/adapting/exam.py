"""Scores matrices on some of a sample's questions, as the shards would rank its passages."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from msa_core.proto import api, node
from prefill_node.adapting.sample import Sample

_RECALL_AT = (1, 5, 16)
# Softens a cosine into a logit.
_TEMPERATURE = 0.05


class Exam:
    """It has a row for each thing that a question needs."""

    def __init__(self, sample: Sample, examples: Mapping[int, node.Example], passages: int) -> None:
        """`examples` are by their index among the sample's questions. They rank its first so many passages."""
        rows = [(index, example, need) for index, example in examples.items() for need in example.relevant]
        self.labelled = torch.tensor([example.labelled for _, example, _ in rows])
        self._sample = sample
        self._passages = passages
        self._questions = [index for index, *_ in rows]
        self._owners = torch.repeat_interleave(torch.tensor(sample.chunk_counts[:passages]))
        self._wanted, self._unwanted = torch.zeros(2, len(rows), passages, dtype=torch.bool)
        self._unwanted.fill_(True)
        for row, (_, example, need) in enumerate(rows):
            self._wanted[row, list(need.indices)] = True
            self._unwanted[row, [index for each in example.relevant for index in each.indices]] = False

    def states(self, layer: int, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """The rows' queries and the chunks' keys, [count, heads, head size], not yet of unit length."""
        pooled = self._sample.questions(layer)[self._questions], self._sample.chunks(layer, self._passages)
        queries, keys = (torch.einsum("ch,hnd->cnd", states, matrix) for states in pooled)
        return queries, keys

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[queries, passages], on the host: the mean cosine over heads, at the best chunk."""
        queries, keys = functional.normalize(queries, dim=-1), functional.normalize(keys, dim=-1)
        cosines = (queries.flatten(1) @ keys.flatten(1).T / keys.shape[1]).cpu()
        floor = cosines.new_full((len(cosines), self._passages), -2.0)
        # A copy, because training can't keep a tensor that was made in inference mode.
        return floor.scatter_reduce(1, self._owners.clone().expand_as(cosines), cosines, "amax")

    def loss(self, scores: Tensor, rows: Tensor) -> Tensor:
        """MSA's contrastive loss: each positive against all the negatives, and not against other positives."""
        logits = scores / _TEMPERATURE
        positive = logits.masked_fill(~self._wanted[rows], -torch.inf).amax(1, keepdim=True)
        negatives = logits.masked_fill(~self._unwanted[rows], -torch.inf)
        return (torch.cat([positive, negatives], 1).logsumexp(1, keepdim=True) - positive).mean()

    def ranks(self, scores: Tensor) -> Tensor:
        """From 1. A tie counts against it."""
        positive = scores.masked_fill(~self._wanted, -torch.inf).amax(1, keepdim=True)
        return torch.sum(~(scores < positive) & ~self._wanted, 1) + 1

    def trial(self, name: str, matrices: Mapping[int, Tensor]) -> api.RouterTrial:
        ranks = self.ranks(torch.stack([self.scores(*self.states(*entry)) for entry in matrices.items()]).mean(0))
        recall = {k: float((ranks <= k).double().mean()) for k in _RECALL_AT}
        return api.RouterTrial(name=name, layers=sorted(matrices), recall=recall, mrr=float((1 / ranks).mean()))

    def choose(self, scores: Mapping[int, Tensor], most: int) -> Sequence[int]:
        """Adds the layer that helps most, for as long as one helps."""
        chosen: list[int] = []
        total, reached = torch.zeros(()), 0.0
        while len(chosen) < min(most, len(scores)):
            others = (layer for layer in scores if layer not in chosen)
            gains = {layer: float((1 / self.ranks(total + scores[layer])).mean()) for layer in others}
            if gains[layer := max(gains, key=gains.__getitem__)] <= reached:
                break
            chosen.append(layer)
            total, reached = total + scores[layer], gains[layer]
        return sorted(chosen)
