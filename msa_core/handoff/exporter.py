"""A prefill rank's end of handoffs. It copies each layer out of the pool, so a slow decode node holds no block here."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from msa_core.distributed.group import Group
from msa_core.handoff.extent import Extent, ticket_for
from msa_core.kernels.quantization import dequantize, quantize
from msa_core.kv.cache import KVCache
from msa_core.kv.parts import KVPart
from msa_core.transport.rows import Rows
from msa_core.transport.sender import Outgoing, Sender
from msa_core.transport.slabs import Buffer
from msa_core.transport.staging import Milestone


class Destination(NamedTuple):
    """A decode node, for one prompt."""

    handoff: str
    # Of each of its ranks.
    parts: list[KVPart]
    int8: bool


class Export(NamedTuple):
    destination: Destination
    extent: Extent
    # By layer.
    memory_slots: list[int]


class Exporter:
    """For the thread that computes."""

    def __init__(self, group: Group, cache: KVCache, sender: Sender) -> None:
        self._group = group
        self._cache = cache
        self._sender = sender
        self._is_source = group.rank in group.mesh.sources()

    def send(self, exports: Sequence[Export], layer: int) -> None:
        """Once the layer's KV is in the pool."""
        if not self._is_source:
            return
        cache = self._cache
        for destination, extent, memory_slots in exports:
            for rank, part in enumerate(destination.parts):
                if layer in cache.part.shared_layers(part):
                    buffer = self._copy(extent.rows(cache, part, layer, memory_slots[layer]), destination.int8)
                    piece = Outgoing(buffer, Milestone(cache.device), layer, memory_slots[layer])
                    self._sender.put(ticket_for(destination.handoff, rank), piece)

    def withdraw(self, handoff: str, decode_ranks: int) -> None:
        """On all ranks: drops whatever hasn't been pulled."""
        with self._group.together("withdraw", handoff, decode_ranks):
            for rank in range(decode_ranks):
                self._sender.withdraw(ticket_for(handoff, rank))

    def _copy(self, rows: Rows, int8: bool) -> Buffer:
        """As the decode node's pool holds KV."""
        cache = self._cache
        if int8 == cache.layout.int8:
            buffer = self._sender.slabs.allocate(rows.size, cache.device)
            rows.read_into(buffer.bytes)
            return buffer
        stored = torch.empty(rows.size, dtype=torch.uint8, device=cache.device)
        rows.read_into(stored)
        kv = stored.view(cache.kv.dtype).view(-1, cache.kv.shape[-1])
        converted: Tensor = quantize(kv) if int8 else dequantize(kv, cache.layout.dtype)
        buffer = self._sender.slabs.allocate(converted.nbytes, cache.device)
        buffer.bytes.copy_(converted.view(-1).view(torch.uint8))
        return buffer
