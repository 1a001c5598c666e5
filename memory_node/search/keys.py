"""Routing keys as they are scanned: as stored, or rounded to int8 with a bound on what that can change."""

import math
from typing import NamedTuple, Self

import numpy
import torch
from torch import Tensor

from msa_core.kernels.structures import WIDTH_MULTIPLE


class Keys(NamedTuple):
    """Each is [layers, chunks, ...], or one layer of that."""

    # The heads side by side. In int8 the rows are padded with zeros.
    values: Tensor
    scales: Tensor
    # No product with a query of length 1 is further than this from the stored key's.
    errors: Tensor

    @classmethod
    def full(cls, stored: Tensor) -> Self:
        return cls(stored.flatten(2), torch.ones(stored.shape[:2]), torch.zeros(stored.shape[:2]))

    @classmethod
    def rounded(cls, stored: Tensor) -> Self:
        """In numpy, since torch's compute threads belong to the worker."""
        layers, chunks, width = stored.flatten(2).shape
        codes = numpy.zeros((layers, chunks, padded(width)), numpy.int8)
        scales, errors = numpy.empty((2, layers, chunks), numpy.float32)
        for layer in range(layers):
            for start in range(0, chunks, _STRIP):
                strip = (layer, slice(start, start + _STRIP))
                keys = _floats(stored[strip].flatten(1))
                scales[strip] = numpy.maximum(numpy.abs(keys).max(1) / 127, numpy.finfo(numpy.float32).tiny)
                steps = keys / scales[strip][:, None]
                codes[*strip, :width] = whole = numpy.rint(steps)
                errors[strip] = scales[strip] * (_lengths(steps - whole) + slack(padded(width)) * _lengths(whole))
        return cls(*map(torch.from_numpy, (codes, scales, errors)))

    def part(self, *index: int | slice | Tensor) -> Self:
        return type(self)(*(tensor[index] for tensor in self))


# Chunks whose temporaries stay in cache.
_STRIP = 128


def padded(width: int) -> int:
    return width + -width % WIDTH_MULTIPLE


def slack(width: int) -> float:
    """For the kernel's rounding of the query to this many steps (keys.h), and for the arithmetic's own."""
    steps = min(127 * 256, 2**31 // (16 * width))
    return math.sqrt(width) / (2 * steps) + 1e-4


def _floats(rows: Tensor) -> numpy.ndarray:
    if rows.dtype == torch.bfloat16:
        return (rows.view(torch.int16).numpy().astype(numpy.int32) << 16).view(numpy.float32)
    return rows.numpy().astype(numpy.float32, copy=False)


def _lengths(rows: numpy.ndarray) -> numpy.ndarray:
    lengths: numpy.ndarray = numpy.sqrt(numpy.einsum("ij,ij->i", rows, rows))
    return lengths
