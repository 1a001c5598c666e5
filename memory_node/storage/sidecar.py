"""The file beside a large segment that lets a node start without reading the segment. docs/storage.md has the format.

It holds the keys in int8, and a checksum for each passage's keys and K/V at each layer. It is derived from the
segment alone, so one that is missing, damaged or of another version is made again.
"""

import contextlib
import struct
import zlib
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy
import torch

from memory_node.search.keys import Keys, padded
from memory_node.storage.segment import Segment
from msa_core.runtime.folders import private_opener

FORMAT_VERSION = 1
# A mark, the version, the checksum of the segment's outline, and that of the rest of this file.
_HEADER = struct.Struct("<4sIII")
_MARK = b"MSAK"


class Sidecar(NamedTuple):
    keys: Keys
    # uint32 [keys and K/V, layers, passages]
    checksums: numpy.ndarray

    @classmethod
    def of(cls, segment: Segment) -> Self:
        assert segment.keys is not None
        spans = list(pairwise(accumulate(segment.chunks.tolist(), initial=0)))
        checksums = numpy.zeros((2, len(segment.layers), len(spans)), numpy.uint32)
        for tensor, out in zip((segment.keys, segment.kv), checksums, strict=True):
            for layer, rows in enumerate(() if tensor is None else tensor.view(torch.uint8).numpy()):
                out[layer] = [zlib.crc32(rows[start:end]) for start, end in spans]
        return cls(Keys.rounded(segment.keys), checksums)

    @classmethod
    def read(cls, path: Path, segment: Segment, outline: int) -> Self | None:
        assert segment.keys is not None
        try:
            data = numpy.fromfile(path, numpy.uint8)
        except OSError:
            return None
        body = data[_HEADER.size :]
        if bytes(data[: _HEADER.size]) != _HEADER.pack(_MARK, FORMAT_VERSION, outline, zlib.crc32(body.data)):
            return None
        layers, chunks, width = segment.keys.flatten(2).shape
        sizes = (8 * layers * len(segment.additions), 4 * layers * chunks, 4 * layers * chunks)
        if len(body) != sum(sizes) + layers * chunks * padded(width):
            return None
        checksums, scales, errors, codes = numpy.split(body, list(accumulate(sizes)))
        floats = (torch.from_numpy(array.view(numpy.float32)).view(layers, chunks) for array in (scales, errors))
        keys = Keys(torch.from_numpy(codes.view(numpy.int8)).view(layers, chunks, padded(width)), *floats)
        return cls(keys, checksums.view(numpy.uint32).reshape(2, layers, -1).copy())

    def write(self, path: Path, outline: int) -> None:
        """Without it a start is only slower, so a full disk is no error, and a torn file is caught when it is read."""
        arrays = (self.checksums, self.keys.scales.numpy(), self.keys.errors.numpy(), self.keys.values.numpy())
        body = b"".join(array.tobytes() for array in arrays)
        with contextlib.suppress(OSError), open(path, "wb", opener=private_opener) as file:
            file.writelines([_HEADER.pack(_MARK, FORMAT_VERSION, outline, zlib.crc32(body)), body])


def vouches_for(path: Path, outline: int) -> bool:
    """True if it was made from a segment with this outline."""
    with contextlib.suppress(OSError, struct.error), path.open("rb") as file:
        return _HEADER.unpack(file.read(_HEADER.size))[:3] == (_MARK, FORMAT_VERSION, outline)
    return False
