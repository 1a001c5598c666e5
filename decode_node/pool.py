"""The KV pool: one tensor of blocks that all layers share, and the blocks that are swapped out of it."""

import math

import torch
from torch import Tensor

from msa_core import pages
from msa_core.errors import InvalidArgument, quoted
from msa_core.model.loader import Model
from msa_core.quantization import SCALE_BYTES, quantize
from msa_core.residency import Copy, Fill, SwapIn, SwapOut, Transfer
from msa_core.settings import NodeSettings
from msa_core.sizing import cache_tokens, free_host_memory

# Of the host's free memory, unless set. It is taken only as sequences are swapped out.
_SWAP_SHARE = 0.1


class Pool:
    def __init__(self, model: Model, settings: NodeSettings) -> None:
        if settings.kv_dtype not in ("auto", "int8"):
            raise InvalidArgument(f"the KV dtype must be auto or int8, not {quoted(settings.kv_dtype)}")
        decoder, self.block_size = model.decoder, model.attention.block_size
        self.quantized, depth = settings.kv_dtype == "int8", decoder.config.depth
        *heads, head_dim = decoder.config.slot_shape
        slot = (*heads, head_dim + SCALE_BYTES * self.quantized)
        dtype = torch.int8 if self.quantized else decoder.dtype
        token_bytes = depth * math.prod(slot) * dtype.itemsize

        tokens = cache_tokens(model, settings, token_bytes)
        swap_tokens = settings.swap_tokens
        if swap_tokens is None:
            swap_tokens = min(tokens, int(free_host_memory() * _SWAP_SHARE) // token_bytes)
        self.total, self.swap_total = (math.ceil(count / self.block_size) * depth for count in (tokens, swap_tokens))
        self.blocks = pages.empty((self.total, self.block_size, *slot), dtype, decoder.device)
        if not self.blocks.is_cpu:  # flash-attn may read a page's unused slots, so they must not hold NaN.
            self.blocks.zero_()
        self._slots = self.blocks.flatten(0, 1)
        self._swapped: dict[object, Tensor] = {}

    def holds(self, kv: Tensor) -> bool:
        """True if these are slots as the pool keeps them."""
        return kv.shape[1:] == self.blocks.shape[2:] and kv.dtype == self.blocks.dtype

    def write(self, slots: Tensor, kv: Tensor) -> None:
        self._slots.index_copy_(0, slots, quantize(kv) if self.quantized else kv)

    def carry_out(self, transfer: Transfer) -> None:
        device = self.blocks.device
        match transfer:
            case Fill(blocks, kv) if device.type == "cpu":
                # numpy keeps to one thread. torch's others would take their cores from the prefill that is sending.
                target, source = self.blocks.view(torch.uint8).numpy(), kv.view(torch.uint8).numpy()
                whole, rest = divmod(len(source), self.block_size)
                target[blocks[:whole]] = source[: len(source) - rest].reshape(whole, *target.shape[1:])
                target[blocks[whole : whole + 1], :rest] = source[len(source) - rest :]
            case Fill(blocks, kv):
                starts = torch.tensor(blocks, device=device)[:, None] * self.block_size
                slots = (starts + torch.arange(self.block_size, device=device)).flatten()[: len(kv)]
                self._slots.index_copy_(0, slots, kv.to(device))
            case Copy(source, target):
                self.blocks[target] = self.blocks[source]
            case SwapOut(sequence, blocks):
                self._swapped[sequence] = self.blocks[blocks].cpu()
            case SwapIn(sequence, places, blocks):
                saved = self._swapped.pop(sequence, None)
                if blocks:
                    assert saved is not None
                    self.blocks[blocks] = saved[places].to(device)
