"""Whole passages' keys on a GPU, in arrays of fixed capacity."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from memory_node.search.keys import Keys, padded, slack
from memory_node.search.passages import Passages, mark_removed
from msa_core.settings import ROUTING_BYTES_PER_CHUNK

# Capacities are multiples of this, so that each layer's keys begin at a multiple of 16 bytes.
ALIGNMENT = 16
# Keys are moved and converted so many elements at a time, which bounds the temporaries.
_STRIP_ELEMENTS = 1 << 24
# By the keys' type: the type in which the scan multiplies, and how far that can move a product of unit vectors.
# The query is rounded to the nearest in 16 bits. In float32, tensor cores cut both sides to 11 bits.
PRODUCTS = {
    torch.int8: (torch.float16, 2**-11),
    torch.float16: (torch.float16, 2**-11),
    torch.bfloat16: (torch.bfloat16, 2**-8),
    torch.float32: (torch.float32, 2**-9),
}


def chunk_cost(keys: Keys) -> int:
    """The bytes of a device that each chunk of such keys takes."""
    layers, _, width = keys.values.shape
    return layers * (width * keys.values.itemsize + 8) + ROUTING_BYTES_PER_CHUNK


class DeviceTile:
    """Its keys' errors also cover the scan's own rounding. A call that runs out of memory leaves it as it was."""

    def __init__(self, like: Keys, capacity: int, device: torch.device) -> None:
        layers, _, width = like.values.shape
        self.capacity = capacity + -capacity % ALIGNMENT
        self.cost = self.capacity * chunk_cost(like)
        self.chunks = 0
        self.passages = 0
        self.values = torch.empty(layers, self.capacity, width, dtype=like.values.dtype, device=device)
        # The scales, and the errors.
        self.terms = torch.empty(layers, 2, self.capacity, dtype=torch.float32, device=device)
        # For each passage: its number, the versions at which it was added and removed, its first chunk and its size.
        self._rows = torch.empty(5, self.capacity, dtype=torch.int64)
        self._device_rows = torch.empty_like(self._rows, device=device)

    @property
    def keys(self) -> Keys:
        return Keys(self.values, *self.terms.unbind(1)).part(slice(None), slice(self.chunks))

    @property
    def rows(self) -> Tensor:
        """On the host, as `Passages` has them."""
        return self._rows[:3, : self.passages]

    @property
    def sizes(self) -> Tensor:
        return self._rows[4, : self.passages]

    @property
    def device_rows(self) -> Tensor:
        return self._device_rows[:, : self.passages]

    def append(self, passages: Passages) -> None:
        strips = (passages.keys.part(slice(None), span) for span in self._spans(passages.chunks))
        uploaded = (Keys(*(tensor.to(self.values.device) for tensor in strip)) for strip in strips)
        self._extend(map(_with_scan_errors, uploaded), passages.rows, passages.sizes)

    def remove(self, numbers: Tensor, versions: Tensor) -> bool:
        """False if it has none of them. It allocates nothing on the device."""
        if not len(mark_removed(self.rows, numbers, versions)):
            return False
        self.device_rows[2].copy_(self.rows[2])
        return True

    def purged(self, kept: Tensor) -> "DeviceTile":
        """A copy with the passages that are `kept`."""
        chunks = kept.repeat_interleave(self.sizes).nonzero()[:, 0].to(self.values.device)
        tile = DeviceTile(self.keys, len(chunks), self.values.device)
        strips = (self.keys.part(slice(None), chunks[span]) for span in self._spans(len(chunks)))
        tile._extend(strips, self.rows[:, kept], self.sizes[kept])
        return tile

    def rounded(self) -> "DeviceTile":
        """A copy in int8."""
        tile = DeviceTile(_round(self.values[:, :1]), self.capacity, self.values.device)
        strips = (_round(self.keys.values[:, span]) for span in self._spans(self.chunks))
        tile._extend(map(_with_scan_errors, strips), self.rows, self.sizes)
        return tile

    def download(self) -> Passages:
        """Layer by layer, since a copy of anything that isn't contiguous would allocate on the device."""
        keys = Keys(*(torch.stack([layer.cpu() for layer in tensor]) for tensor in self.keys))
        return Passages(keys, self.rows, self.sizes)

    def _extend(self, strips: Iterable[Keys], rows: Tensor, sizes: Tensor) -> None:
        end = self.chunks
        for strip in strips:
            span = slice(end, end + strip.values.shape[1])
            self.values[:, span] = strip.values
            self.terms[:, 0, span] = strip.scales
            self.terms[:, 1, span] = strip.errors
            end = span.stop
        new = slice(self.passages, self.passages + len(sizes))
        starts = self.chunks + sizes.cumsum(0) - sizes
        self._rows[:, new] = torch.vstack([rows, starts, sizes])
        self._device_rows[:, new].copy_(self._rows[:, new])
        self.chunks = end
        self.passages = new.stop

    def _spans(self, chunks: int) -> Iterator[slice]:
        layers, _, width = self.values.shape
        step = max(1, _STRIP_ELEMENTS // (layers * width))
        return (slice(start, start + step) for start in range(0, chunks, step))


def _with_scan_errors(keys: Keys) -> Keys:
    _, rounding = PRODUCTS[keys.values.dtype]
    summing = keys.values.shape[2] * 2**-23 + 1e-4
    lengths = torch.linalg.vector_norm(keys.values.float(), dim=2) * keys.scales
    return keys._replace(errors=keys.errors + (rounding + summing) * lengths)


def _round(values: Tensor) -> Keys:
    """As `Keys.rounded`, on the device."""
    width = values.shape[2]
    exact = values.float()
    scales = (exact.abs().amax(2) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    steps = exact / scales[..., None]
    whole = steps.round()
    lost = torch.linalg.vector_norm(steps - whole, dim=2)
    errors = scales * (lost + slack(padded(width)) * torch.linalg.vector_norm(whole, dim=2))
    return Keys(functional.pad(whole.to(torch.int8), (0, padded(width) - width)), scales, errors)
