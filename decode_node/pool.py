"""The KV pool: one tensor of blocks that all layers share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from msa_core.device import memory_budget
from msa_core.errors import InvalidArgument
from msa_core.model.loader import Model
from msa_core.settings import NodeSettings

# On a CPU, pages that no request has touched cost nothing.
_HOST_BYTES = 4 << 30
# Of what a GPU's budget leaves after the weights; the rest is for activations.
_POOL_SHARE = 0.8


class Pool:
    def __init__(self, model: Model, settings: NodeSettings) -> None:
        decoder, self.block_size = model.decoder, model.attention.block_size
        tokens = settings.kv_tokens or _affordable_tokens(model, settings.memory_fraction)
        self.total = math.ceil(tokens / self.block_size) * decoder.config.depth
        shape = (self.total, self.block_size, *decoder.config.slot_shape)
        # flash-attn may read a page's unused slots, so on a GPU they must not hold NaN.
        allocate = torch.empty if decoder.device.type == "cpu" else torch.zeros
        self.blocks = allocate(shape, dtype=decoder.dtype, device=decoder.device)
        self._slots = self.blocks.flatten(0, 1)

    def write(self, slots: Tensor, kv: Tensor) -> None:
        self._slots.index_copy_(0, slots, kv)

    def fill(self, table: Sequence[int], kv: Tensor) -> None:
        """Writes `kv` from the first slot of the table on."""
        device = self.blocks.device
        starts = torch.tensor(table, device=device)[:, None] * self.block_size
        self.write((starts + torch.arange(self.block_size, device=device)).flatten()[: len(kv)], kv.to(device))


def _affordable_tokens(model: Model, fraction: float) -> int:
    decoder = model.decoder
    token_bytes = decoder.config.depth * math.prod(decoder.config.slot_shape) * decoder.dtype.itemsize
    budget = memory_budget(decoder.device, fraction)
    if budget is None:
        return min(_HOST_BYTES // token_bytes, 1 << 18)
    spare = min(budget - torch.cuda.memory_allocated(decoder.device), torch.cuda.mem_get_info(decoder.device)[0])
    if spare * _POOL_SHARE < token_bytes:
        raise InvalidArgument(f"the weights leave no room for KV in {budget / 2**30:.1f} GiB of {decoder.device}")
    return int(spare * _POOL_SHARE) // token_bytes
