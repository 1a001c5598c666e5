"""Where a piece comes from, or where it lands."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy
import torch
from torch import Tensor

from msa_core.errors import InvalidArgument
from msa_core.kernels.library import kernels
from msa_core.runtime.tasks import to_the_end
from msa_core.transport.slabs import PAGE_BYTES, Buffer, whole_pages
from msa_core.transport.staging import beside_compute, upload, upload_arrays

# A smaller copy takes less time than handing it to a thread.
_THREAD_BYTES = 2 << 20


@dataclass(frozen=True)
class Rows:
    """Some rows, of `width` bytes each, of a pool or a slab."""

    # All of it, as flat bytes. It lives as long as its process, so that it can be registered with a network card.
    memory: Tensor
    width: int
    # int64
    indices: numpy.ndarray

    def __post_init__(self) -> None:
        if self.size and not 0 <= self.indices.min() <= self.indices.max() < len(self.memory) // self.width:
            raise IndexError("rows lie outside their memory")

    @classmethod
    def of(cls, buffer: Buffer) -> "Rows":
        """With the rest of its last page."""
        first = buffer.offset // PAGE_BYTES
        return cls(buffer.slab.bytes, PAGE_BYTES, first + numpy.arange(whole_pages(buffer.size) // PAGE_BYTES))

    @property
    def size(self) -> int:
        return len(self.indices) * self.width

    def split(self, most_bytes: int) -> Iterator["Rows"]:
        count = max(1, most_bytes // self.width)
        for start in range(0, len(self.indices), count):
            yield replace(self, indices=self.indices[start : start + count])

    def extents(self) -> numpy.ndarray:
        """[runs of adjacent rows, 2]: the address of each, and its size."""
        starts = numpy.flatnonzero(numpy.diff(self.indices, prepend=-2) != 1)
        counts = numpy.diff(starts, append=len(self.indices))
        addresses = self.memory.data_ptr() + self.indices[starts] * self.width
        return numpy.stack([addresses, counts * self.width], 1).astype(numpy.uint64)

    def read_into(self, out: Tensor) -> None:
        """On the thread that computes. `out` is flat bytes on the same device."""
        if not out.is_cpu:
            [index] = upload_arrays([self.indices.astype(numpy.int32)], out.device)
            torch.index_select(self._words(self.memory), 0, index, out=self._words(out))
        elif compiled := kernels():
            compiled("gather_rows", self.memory, self.indices, len(self.indices), self.width, out)
        else:
            self._records(self.memory).take(self.indices, out=self._records(out), mode="clip")

    def write(self, data: memoryview | Tensor) -> None:
        """On any thread. `data` is the host's or else the same GPU's. It has landed when this returns."""
        if len(data) != self.size:
            raise InvalidArgument(f"{len(data)} bytes of KV came where {self.size} belong")
        if not self.memory.is_cpu:
            self._write_on_device(data)
        elif compiled := kernels():
            compiled("scatter_rows", self.memory, self.indices, len(self.indices), self.width, numpy.asarray(data))
        else:
            self._records(self.memory)[self.indices] = self._records(data)

    def _write_on_device(self, data: memoryview | Tensor) -> None:
        device = self.memory.device
        with beside_compute(device):
            if isinstance(data, memoryview):
                pinned = torch.empty(len(data), dtype=torch.uint8, pin_memory=True)
                pinned.numpy()[:] = data
                data = pinned.to(device, non_blocking=True)
            index = upload(torch.from_numpy(self.indices), device)
            self._words(self.memory).index_copy_(0, index, self._words(data))

    def _records(self, flat: Tensor | memoryview) -> numpy.ndarray:
        return numpy.asarray(flat).view(numpy.dtype((numpy.void, self.width)))

    def _words(self, flat: Tensor) -> Tensor:
        """Kernels copy an element at a time, and every row is a whole number of words."""
        return flat.view(torch.int32).view(-1, self.width // 4)


async def land(copy: Callable[[], None], targets: list[Rows]) -> None:
    """Runs a copy to those rows. Even when it is cancelled, it returns only after the copy."""
    if targets[0].memory.is_cpu and sum(rows.size for rows in targets) < _THREAD_BYTES:
        copy()
    else:
        await to_the_end(asyncio.to_thread(copy))
