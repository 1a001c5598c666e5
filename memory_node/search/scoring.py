"""Scores passages on the host, by whichever kernel suits the queries. Each reads the keys once for the whole batch."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from memory_node.search.keys import Keys
from memory_node.search.query import Probe
from msa_core.kernels import structures
from msa_core.kernels.library import address, kernels

# The most elements in any temporary. On a CPU a strip should stay in cache; a GPU wants few calls.
_CPU_ELEMENTS = 1 << 19
_ACCELERATOR_ELEMENTS = 1 << 24


def score_passages(keys: Keys, owners: Tensor, passages: int, probes: Sequence[Probe]) -> list[Tensor]:
    """For each probe, [passages] of scores that those of the stored keys don't exceed. With full keys they are equal.

    `keys` are one layer's. `owners` is int32, gives each chunk's passage, and rises from 0 without gaps.
    """
    scores: dict[Probe, Tensor] = {}
    folded = [probe for probe in probes if probe.folded]
    if folded and keys.values.dtype == torch.int8 and kernels():
        scores.update(zip(folded, compiled(keys, owners, passages, folded), strict=True))
    if rest := [probe for probe in probes if probe not in scores]:
        scores.update(zip(rest, in_pytorch(keys, owners, passages, rest), strict=True))
    return [scores[probe] for probe in probes]


def score_chosen(keys: Keys, chosen: numpy.ndarray, owners: numpy.ndarray, probe: Probe) -> numpy.ndarray:
    """The same for some of the chunks, whose `owners` these are."""
    if keys.values.dtype == torch.int8 and kernels():
        return _compiled(keys, chosen, owners, [probe])[0]  # type: ignore[no-any-return]
    few = keys.part(torch.from_numpy(chosen))
    return in_pytorch(few, torch.from_numpy(owners), int(owners[-1]) + 1, [probe])[0].numpy()


def score_stored(stored: Sequence[Tensor], probe: Probe) -> list[float]:
    """A few passages, each [chunks, heads, head size]. A probe in float64 makes equal ones tie wherever they stand."""
    sizes = numpy.array([keys.shape[0] for keys in stored])
    rows = torch.cat(list(stored)).to(probe.rows.dtype)
    by_chunk, starts = _score_rows(rows.flatten(1), probe).numpy(), sizes.cumsum() - sizes
    reduced = (numpy.add if probe.mean_of_chunks else numpy.maximum).reduceat(by_chunk, starts)
    return list((reduced / sizes if probe.mean_of_chunks else reduced).astype(numpy.float32).tolist())


def score_chunks(values: Tensor, probes: Sequence[Probe]) -> Tensor:
    """[probes, chunks], before any scale. It runs on any device, without waiting for it."""
    chunks, width = values.shape
    per_chunk = max(width, *(len(p.rows) * (1 if p.folded else p.vectors.shape[2]) for p in probes))
    strip = max(1, (_CPU_ELEMENTS if values.is_cpu else _ACCELERATOR_ELEMENTS) // per_chunk)
    by_chunk = probes[0].rows.new_empty(len(probes), chunks)
    for start in range(0, chunks, strip):
        rows = values[start : start + strip, : probes[0].rows.shape[1]].to(by_chunk.dtype)
        for probe, out in zip(probes, by_chunk, strict=True):
            out[start : start + strip] = _score_rows(rows, probe)
    return by_chunk


def in_pytorch(keys: Keys, owners: Tensor, passages: int, probes: Sequence[Probe]) -> Tensor:
    by_chunk = score_chunks(keys.values, probes)
    scores, index = by_chunk.new_zeros(len(probes), passages), owners.long()
    for probe, own, out in zip(probes, by_chunk, scores, strict=True):
        bounds = own.mul_(keys.scales).add_(keys.errors, alpha=probe.reach)
        out.scatter_reduce_(0, index, bounds, "mean" if probe.mean_of_chunks else "amax", include_self=False)
    return scores


def compiled(keys: Keys, owners: Tensor, passages: int, probes: Sequence[Probe]) -> Tensor:
    return torch.from_numpy(_compiled(keys, None, owners.numpy(), probes))


def _compiled(
    keys: Keys, chosen: numpy.ndarray | None, owners: numpy.ndarray, probes: Sequence[Probe]
) -> numpy.ndarray:
    library, rows = kernels(), numpy.concatenate([probe.rows.numpy() for probe in probes])
    assert library and rows.shape[1] <= keys.values.shape[1] and owners.dtype == numpy.int32
    spans = pairwise(accumulate((probe.rows.shape[0] for probe in probes), initial=0))
    queries = (structures.Query * len(probes))(
        *(structures.Query(*s, p.mean_of_tokens, p.mean_of_chunks, p.reach) for s, p in zip(spans, probes, strict=True))
    )
    matrix = structures.Keys(address(keys.values), address(keys.scales), len(owners), keys.values.shape[1])
    scores = numpy.empty((len(probes), owners[-1] + 1), numpy.float32)
    library("scan", matrix, keys.errors, chosen, owners, rows, rows.shape[1], queries, len(probes), scores)
    return scores


def _score_rows(rows: Tensor, probe: Probe) -> Tensor:
    tokens, group, heads, _ = probe.vectors.shape
    if probe.folded:
        by_token = functional.linear(rows, probe.rows)
    else:
        by_head = rows.unflatten(1, (heads, -1)).transpose(0, 1) @ probe.vectors.permute(2, 3, 0, 1).flatten(2)
        by_token = by_head.amax(0).view(-1, tokens, group).amax(2)
    return by_token.mean(1) if probe.mean_of_tokens else by_token.amax(1)
