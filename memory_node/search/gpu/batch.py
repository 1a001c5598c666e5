"""A pass's queries as tensors on the device, which go up in one copy."""

from collections.abc import Sequence
from dataclasses import replace

import numpy
import torch

from memory_node.search.query import Probe
from msa_core.transport.staging import upload_arrays

# The rows that the scan multiplies at once.
BLOCK_TOKENS = 64
# A query is divided by its reach, so a shorter one counts as this long.
_LEAST_REACH = 1e-15


class QueryBatch:
    """The kernels score the queries that are `fused`, which come first in its tables, and PyTorch the `others`."""

    def __init__(self, fused: Sequence[Probe], others: Sequence[Probe], width: int, device: torch.device) -> None:
        """`width` is that of the keys, which in int8 are padded."""
        probes = [*fused, *others]
        lengths = numpy.array([len(probe.rows) for probe in fused] + [0] * len(others))
        reaches = numpy.array([max(probe.reach, _LEAST_REACH) for probe in probes], numpy.float32)
        filters, spans = _filters(probes)
        layout = [
            (end - length, end, probe.mean_of_tokens, probe.mean_of_chunks, probe.query.version, *span)
            for probe, length, end, span in zip(probes, lengths, lengths.cumsum(), spans, strict=True)
        ]
        arrays = [
            numpy.array(layout, numpy.int64).view(numpy.int32),
            _rows(fused, width),
            reaches,
            numpy.repeat(1 / reaches, lengths)[:, None],
            _groups(lengths[: len(fused)].tolist()),
            filters,
        ]
        uploaded = upload_arrays([*arrays, *(probe.vectors.numpy() for probe in others)], device)

        # [queries, 7]: its first row and the end of its rows; whether it takes the mean of its tokens, and of a
        # passage's chunks; its version; the first word of its filter, and how many words that has, or -1 for none.
        self.layout = uploaded[0].view(torch.int64)
        # [rows, width], float32
        self.rows = uploaded[1]
        # [queries]
        self.reaches = uploaded[2]
        self._row_factors = uploaded[3]
        # [groups, 2]: the first and the end of some queries that share a block of rows, or of one that fills several.
        self.groups = uploaded[4]
        # [words], int32: a bit for each passage number.
        self.filters = uploaded[5]
        self.others = [
            Probe(replace(probe.query, vectors=vectors))
            for probe, vectors in zip(others, uploaded[len(arrays) :], strict=True)
        ]

    def unit_rows(self, dtype: torch.dtype) -> torch.Tensor:
        """The rows over their query's reach, which brings them within float16's range."""
        return torch.mul(self.rows, self._row_factors, out=torch.empty_like(self.rows, dtype=dtype))


def _rows(probes: Sequence[Probe], width: int) -> numpy.ndarray:
    rows = numpy.zeros((sum(len(probe.rows) for probe in probes), width), numpy.float32)
    if probes:
        numpy.concatenate([probe.rows.numpy() for probe in probes], out=rows[:, : probes[0].rows.shape[1]])
    return rows


def _groups(lengths: Sequence[int]) -> numpy.ndarray:
    groups: list[list[int]] = []
    room = 0
    for query, length in enumerate(lengths):
        if length > room:
            groups.append([query, query])
            room = BLOCK_TOKENS
        groups[-1][1] += 1
        room -= length
    return numpy.array(groups, numpy.int32).reshape(-1, 2)


def _filters(probes: Sequence[Probe]) -> tuple[numpy.ndarray, list[tuple[int, int]]]:
    """The distinct filters end to end, after a word of zeros, and each probe's first word and count of words."""
    spans: dict[bytes | None, tuple[int, int]] = {None: (0, -1)}
    data = bytearray(4)
    for probe in probes:
        allowed = probe.query.allowed
        if allowed is not None and allowed not in spans:
            spans[allowed] = (len(data) // 4, -(-len(allowed) // 4))
            data += allowed + bytes(-len(allowed) % 4)
    return numpy.frombuffer(data, numpy.int32), [spans[probe.query.allowed] for probe in probes]
