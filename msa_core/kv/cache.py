"""One rank's part of every KV block, on its device."""

import math
from dataclasses import dataclass, replace

import numpy
import torch
from torch import Tensor

from msa_core.kernels.quantization import SCALE_BYTES
from msa_core.kv.parts import KVPart
from msa_core.kv.window import Window
from msa_core.runtime import pages
from msa_core.transport.rows import Rows
from msa_core.transport.staging import SideUpload, upload, upload_arrays

# KV that has come from the host waits on the device, outside the pool, until there is this much.
_ARRIVING_BYTES = 64 << 20


@dataclass(frozen=True)
class KVLayout:
    """What a slot holds. Pools, transfers and caches read it, and know nothing else of the model."""

    layers: int
    kv_heads: int
    head_dim: int
    # The model's precision.
    dtype: torch.dtype
    block_size: int
    int8: bool = False
    # The width of a hidden state, in an engine whose prompts wait between two layers. Else 0.
    state_size: int = 0
    window: Window | None = None

    @property
    def slot_shape(self) -> tuple[int, int, int]:
        """One token's, or one chunk's, K and V at one layer."""
        return (2, self.kv_heads, self.head_dim + SCALE_BYTES * self.int8)

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.int8 if self.int8 else self.dtype

    @property
    def token_bytes(self) -> int:
        """At all layers, with its two hidden states."""
        kv = self.layers * math.prod(self.slot_shape) * self.stored_dtype.itemsize
        return kv + 2 * self.state_size * self.dtype.itemsize

    def narrow(self, part: KVPart) -> "KVLayout":
        """What a rank has of a block."""
        return replace(
            self, layers=len(part.layers), kv_heads=len(part.heads), block_size=self.block_size // part.stripes
        )


class KVCache:
    """Its methods take slots as the node numbers them, and only those on its own stripe."""

    def __init__(self, layout: KVLayout, part: KVPart, blocks: int, device: torch.device) -> None:
        """`layout` is the whole node's."""
        self.layout = layout
        self.part = part
        self.device = device
        own = layout.narrow(part)
        # [layers, blocks, block size, 2, KV heads, row]
        self.kv = pages.empty((own.layers, blocks, own.block_size, *own.slot_shape), layout.stored_dtype, device)
        if not self.kv.is_cpu:  # A kernel may read a block's unused slots, so they must not hold NaN.
            self.kv.zero_()
        window = layout.window
        order = window.global_layers + window.sliding_layers if window else part.layers
        self._places = {layer: place for place, layer in enumerate(order)}
        self.layers = {layer: self.kv[place] for layer, place in self._places.items()}
        for layer in window.global_layers if window else ():
            self.layers[layer] = self.kv[self._places[layer] :].flatten(0, 1)
        self._bytes = self.kv.view(-1).view(torch.uint8)
        # [2, blocks, block size, hidden]. The first holds each token's input to its first router layer, which is
        # cached with the lower layers' KV. The second holds its input to the router layer that it now waits at.
        self.states = pages.empty((2, blocks, layout.block_size, layout.state_size), layout.dtype, device)
        self.state_rows = self.states.flatten(0, 2)
        self._arriving: list[tuple[int, SideUpload]] = []
        self._arriving_bytes = 0
        self._swapped: dict[int, Tensor] = {}

    def fill(self, layer: int, slots: numpy.ndarray, kv: Tensor) -> None:
        """On a GPU the copy only begins, beside whatever the device computes next, and `settle` completes it."""
        slots = slots // self.part.stripes
        if self.kv.is_cpu:
            # numpy keeps to one thread. torch's others would take their cores from the prefill that is sending.
            self.layers[layer].flatten(0, 1).view(torch.uint8).numpy()[slots] = kv.view(torch.uint8).numpy()
            return
        self._arriving.append((layer, SideUpload([torch.from_numpy(slots).long(), kv], self.device)))
        self._arriving_bytes += kv.nbytes
        if self._arriving_bytes > _ARRIVING_BYTES:
            self.settle()

    def settle(self) -> None:
        """Puts what `fill` has brought into its slots. It comes before any other use of the blocks."""
        while self._arriving:
            layer, arriving = self._arriving[0]
            slots, kv = arriving.join()
            self.layers[layer].flatten(0, 1).index_copy_(0, slots, kv)
            del self._arriving[0]
        self._arriving_bytes = 0

    def read(self, layer: int, slots: numpy.ndarray) -> Tensor:
        """A copy: [slots, 2, KV heads, row]."""
        self.settle()
        [index] = upload_arrays([slots // self.part.stripes], self.device)
        return self.layers[layer].flatten(0, 1).index_select(0, index)

    def rows(self, layer: int, slots: numpy.ndarray, heads: range) -> Rows:
        """Where some heads of those slots are, in the order [slots, 2, heads]. It touches no tensor."""
        _, blocks, block_size, _, own_heads, row = self.kv.shape
        row_bytes = row * self.kv.itemsize
        # Counted through all layers.
        places = self._places[layer] * blocks * block_size + slots.astype(numpy.int64) // self.part.stripes
        if heads == self.part.heads:
            return Rows(self._bytes, 2 * own_heads * row_bytes, places)
        # So many neighbouring heads make one row.
        first = heads.start - self.part.first_head
        together = math.gcd(first, len(heads), own_heads)
        in_slot = numpy.add.outer([0, own_heads], numpy.arange(first, first + len(heads), together))
        indices = numpy.add.outer(places * 2 * own_heads, in_slot).ravel() // together
        return Rows(self._bytes, together * row_bytes, indices)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        self.settle()
        source, target = self._indices(sources, targets)
        for tensor in (self.kv, self.states):
            tensor.index_copy_(1, target, tensor.index_select(1, source))

    def fold(self, sources: list[int], target: int) -> None:
        """See `Window`."""
        assert self.layout.window
        self.settle()
        [index] = self._indices(sources)
        kept = self.kv[: len(self.layout.window.global_layers)].index_select(1, index).transpose(0, 1).flatten(0, 1)
        self.kv[: len(kept), target] = kept

    def read_states(self, blocks: list[int]) -> Tensor:
        """A copy of their cached hidden states."""
        [index] = self._indices(blocks)
        return self.states[0].index_select(0, index)

    def write_states(self, blocks: list[int], states: Tensor) -> None:
        [index] = self._indices(blocks)
        self.states[0].index_copy_(0, index, states.to(self.device))

    def swap_out(self, owner: int, blocks: list[int]) -> None:
        """A layer at a time, since the device has little room when this is needed."""
        self.settle()
        [index] = self._indices(blocks)
        self._swapped[owner] = torch.stack([layer.index_select(0, index).cpu() for layer in self.layers.values()])

    def swap_in(self, owner: int, places: list[int], blocks: list[int]) -> None:
        saved = self._swapped.pop(owner, None)
        if not blocks:
            return
        assert saved is not None
        self.settle()
        [index] = self._indices(blocks)
        for layer, kv in zip(self.layers.values(), saved, strict=True):
            layer.index_copy_(0, index, upload(kv[places], self.device))

    def _indices(self, *lists: list[int]) -> list[Tensor]:
        arrays = [numpy.array(blocks, numpy.int32) for blocks in lists]
        return [tensor.long() for tensor in upload_arrays(arrays, self.device)]


def slots_of(blocks: list[int], block_size: int, start: int, stop: int) -> numpy.ndarray:
    """Where in the pool a table's slots from `start` to `stop` are."""
    places = numpy.arange(start, stop, dtype=numpy.int32)
    return numpy.array(blocks, numpy.int32)[places // block_size] * block_size + places % block_size
