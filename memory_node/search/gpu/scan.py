"""One pass of some queries over a shard's keys on a GPU: one copy up, a few launches, and one wait.

The scan multiplies in the tensor cores' precision, so that it goes as fast as the keys can be read, and yields
bounds. The passages with the highest are then scored exactly: here if the device has their keys as stored, and
otherwise by the caller.
"""

import math
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from memory_node.search.candidates import NO_CANDIDATES, Candidates, Findings
from memory_node.search.gpu import operators, oracles
from memory_node.search.gpu.batch import QueryBatch
from memory_node.search.gpu.directory import Directory
from memory_node.search.gpu.tile import PRODUCTS
from memory_node.search.query import Probe
from memory_node.search.scoring import score_chunks
from msa_core.routing import Hit
from msa_core.transport.staging import Download


class Scan:
    def __init__(
        self, directory: Directory, layer: int, probes: Sequence[Probe], depth: int, uses_triton: bool
    ) -> None:
        """Begins the pass, which keeps `depth` passages for each probe. It allocates nothing after this."""
        fused = [probe for probe in probes if probe.folded and uses_triton]
        others = [probe for probe in probes if probe not in fused]
        batch = QueryBatch(fused, others, directory.values[0].shape[2], directory.device)
        self._probes = fused + others

        chunk_bounds = batch.reaches.new_empty(len(probes), directory.slots)
        if fused:
            _scan_with_kernel(directory, layer, batch, chunk_bounds)
        if others:
            _scan_with_pytorch(directory, layer, batch, chunk_bounds)
        bound_passages = operators.bound_passages if uses_triton else oracles.bound_passages
        bounds = bound_passages(chunk_bounds, directory.passages, batch.layout, batch.filters)

        self._keeps_all = depth >= bounds.shape[1]
        top = bounds.topk(min(depth, bounds.shape[1]), sorted=False)
        results = [directory.passages[0].take(top.indices), top.values]
        if fused and directory.values[0].dtype != torch.int8:
            tables = (directory.values, directory.tiles, directory.passages, directory.passage_tiles)
            results.append(operators.rescore(*tables, layer, batch.rows, batch.layout, top.indices[: len(fused)]))
        self._download = Download(results)

    def wait(self) -> dict[Probe, Findings]:
        numbers, bounds, *rescored = (tensor.numpy() for tensor in self._download.wait())
        scores = rescored[0] if rescored else ()
        found = {}
        for index, probe in enumerate(self._probes):
            candidates = Candidates(numbers[index], bounds[index])
            cutoff = -math.inf if self._keeps_all else float(candidates.bounds.min())
            if index < len(scores):
                found[probe] = Findings(_top_k(candidates, scores[index], probe.query.top_k), NO_CANDIDATES, cutoff)
            else:
                found[probe] = Findings([], candidates.merged(NO_CANDIDATES, len(candidates.bounds)), cutoff)
        return found


def _scan_with_kernel(directory: Directory, layer: int, batch: QueryBatch, bounds: Tensor) -> None:
    dtype, _ = PRODUCTS[directory.values[0].dtype]
    tables = (directory.values, directory.terms, directory.tiles, directory.blocks)
    operators.bound_chunks(*tables, layer, batch.unit_rows(dtype), batch.reaches, batch.layout, batch.groups, bounds)


def _scan_with_pytorch(directory: Directory, layer: int, batch: QueryBatch, bounds: Tensor) -> None:
    others = slice(-len(batch.others), None)
    sizes = [keys.values.shape[1] for keys in directory.keys]
    for keys, out in zip(directory.keys, bounds[others].split(sizes, 1), strict=True):
        values, scales, errors = keys.part(layer)
        out.copy_(score_chunks(values, batch.others).mul_(scales).addcmul_(batch.reaches[others, None], errors))


def _top_k(candidates: Candidates, scores: numpy.ndarray, top_k: int) -> list[Hit]:
    """Ties go to the lower number."""
    visible = candidates.bounds > -math.inf
    numbers = candidates.numbers[visible]
    scores = scores[visible]
    order = numpy.lexsort((numbers, -scores))[:top_k]
    return list(map(Hit, numbers[order].tolist(), scores[order].tolist()))
