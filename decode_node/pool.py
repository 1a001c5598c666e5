"""The KV pool: blocks that all layers share, and those that are swapped out. Each rank stores its own heads."""

import math

import torch
from torch import Tensor

from decode_node.store import Store
from msa_core.distributed.group import ByHead
from msa_core.engine.kv_cache_manager import Copy, Fill, SwapIn, SwapOut, Transfer
from msa_core.engine.sizing import cache_tokens, free_host_memory
from msa_core.errors import InvalidArgument, quoted
from msa_core.kv.quantization import SCALE_BYTES
from msa_core.models.loader import Model
from msa_core.settings import NodeSettings

# Of the host's free memory, unless set. It is taken only as sequences are swapped out.
_SWAP_SHARE = 0.1


class Pool:
    def __init__(self, model: Model, settings: NodeSettings) -> None:
        if settings.kv_dtype not in ("auto", "int8"):
            raise InvalidArgument(f"the KV dtype must be auto or int8, not {quoted(settings.kv_dtype)}")
        decoder, config, self._group = model.decoder, model.decoder.config, model.share.group
        self.block_size, self.quantized = model.share.attention.block_size, settings.kv_dtype == "int8"
        self._slot = (2, config.kv_heads, config.head_dim + SCALE_BYTES * self.quantized)
        self._dtype = torch.int8 if self.quantized else decoder.dtype
        self.block_bytes = self.block_size * math.prod(self._slot) * self._dtype.itemsize

        # Ranks on a CPU share its memory. Otherwise the first has the most heads, and the least room.
        token_bytes = config.depth * self.block_bytes // self.block_size
        heads = config.kv_heads if decoder.device.type == "cpu" else self._group.part.narrow(config).kv_heads
        tokens, swap_tokens = (
            cache_tokens(model, settings, token_bytes * heads // config.kv_heads),
            settings.swap_tokens,
        )
        if swap_tokens is None:
            swap_tokens = min(tokens, int(free_host_memory() * _SWAP_SHARE) // token_bytes)
        self.total, self.swap_total = (math.ceil(n / self.block_size) * config.depth for n in (tokens, swap_tokens))
        self.store = Store(model.share)
        self._group.run(self.store.allocate, self.total, self.quantized)

    def holds(self, kv: Tensor) -> bool:
        """True if these are slots as the pool takes them, with all heads."""
        return kv.shape[1:] == self._slot and kv.dtype == self._dtype

    def carry_out(self, transfer: Transfer) -> None:
        run, store = self._group.run, self.store
        match transfer:
            case Fill(blocks, kv):
                run(store.fill, blocks, ByHead(kv, self._slot[1]))
            case Copy(source, target):
                run(store.copy, source, target)
            case SwapOut(sequence, blocks):
                run(store.swap_out, id(sequence), blocks)
            case SwapIn(sequence, places, blocks):
                run(store.swap_in, id(sequence), places, blocks)
