"""One rank's heads of every KV block, and the layers' pass over them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from msa_core.attention.compiled import MAX_QUERIES, CompiledAttention, Sequences
from msa_core.kv.quantization import SCALE_BYTES, quantize
from msa_core.layers.lora import Mixture
from msa_core.layers.rope import Rotation
from msa_core.models.loader import Share
from msa_core.runtime import pages


class Store:
    """Every rank has one, and runs its `functions`."""

    def __init__(self, share: Share) -> None:
        self.functions = (self.allocate, self.fill, self.copy, self.swap_out, self.swap_in, self.step)
        self._share = share
        self._size = share.attention.block_size
        self._swapped: dict[int, Tensor] = {}

    def allocate(self, total: int, quantized: bool) -> None:
        share = self._share
        *heads, head_dim = share.group.part.narrow(share.config).slot_shape
        shape = (total, self._size, *heads, head_dim + SCALE_BYTES * quantized)
        self.blocks = pages.empty(shape, torch.int8 if quantized else share.weights.dtype, share.weights.device)
        if not self.blocks.is_cpu:  # flash-attn may read a page's unused slots, so they must not hold NaN.
            self.blocks.zero_()
        self._slots = self.blocks.flatten(0, 1)

    def fill(self, blocks: list[int], kv: Tensor) -> None:
        if self.blocks.is_cpu:
            # numpy keeps to one thread. torch's others would take their cores from the prefill that is sending.
            target, source = self.blocks.view(torch.uint8).numpy(), kv.view(torch.uint8).numpy()
            whole, rest = divmod(len(source), self._size)
            target[blocks[:whole]] = source[: len(source) - rest].reshape(whole, *target.shape[1:])
            target[blocks[whole : whole + 1], :rest] = source[len(source) - rest :]
        else:
            device = self.blocks.device
            slots = torch.tensor(blocks, device=device)[:, None] * self._size + torch.arange(self._size, device=device)
            self._slots.index_copy_(0, slots.flatten()[: len(kv)], kv.to(device))

    def copy(self, source: int, target: int) -> None:
        self.blocks[target] = self.blocks[source]

    def swap_out(self, owner: int, blocks: list[int]) -> None:
        self._swapped[owner] = self.blocks[blocks].cpu()

    def swap_in(self, owner: int, places: list[int], blocks: list[int]) -> None:
        saved = self._swapped.pop(owner, None)
        if blocks:
            assert saved is not None
            self.blocks[blocks] = saved[places].to(self.blocks.device)

    def step(
        self,
        hidden: Tensor,
        angles: Sequence[Tensor],
        mixture: Mixture,
        counts: list[int],
        lengths: Tensor,
        tables: Tensor,
    ) -> Tensor:
        """Takes so many tokens of each sequence through every layer, and writes their KV.

        `lengths` [layers, sequences] count those tokens too, and `tables` are [layers, sequences, blocks].
        """
        share, rotation, size = self._share, Rotation(*angles), self._size
        if (
            share.stack
            and isinstance(share.attention, CompiledAttention)
            and max(counts) <= MAX_QUERIES
            and not mixture
        ):
            share.stack.step(hidden, rotation, self.blocks, Sequences(counts, lengths, tables))
            return hidden
        owners = torch.tensor([i for i, count in enumerate(counts) for _ in range(count)])
        places = lengths[:, owners] + torch.tensor([i for n in counts for i in range(-n, 0)])  # [layers, tokens]
        slots = tables[torch.arange(len(tables))[:, None], owners, places // size].long() * size + places % size
        per_layer = (slots.to(hidden.device), tables.to(hidden.device), lengths.tolist())
        for layer, layer_slots, layer_tables, key_lengths in zip(share.layers, *per_layer, strict=True):
            _, _, q, kv = layer.project(hidden, rotation, mixture)
            self._slots.index_copy_(0, layer_slots, quantize(kv) if self.blocks.dtype == torch.int8 else kv)
            attended = share.attention.paged(q, self.blocks, layer_tables, counts, key_lengths)
            hidden = layer.finish(hidden, attended, mixture)
        return hidden
