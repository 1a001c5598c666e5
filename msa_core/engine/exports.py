"""Sends prompts' KV to their decode nodes, each layer while the next is computed."""

import numpy
from torch import Tensor

from msa_core.engine.outbox import Outbox
from msa_core.engine.request import LayerKV, Request
from msa_core.engine.scheduler import Batch
from msa_core.kv.cache import slots_of
from msa_core.transport.staging import Download


class Exports:
    """Those of one batch. A prompt's KV at a layer is whole once its last token is there."""

    def __init__(self, batch: Batch[Request], block_size: int, outbox: Outbox) -> None:
        self._outbox = outbox
        self._requests = [run.sequence for run in batch.runs if run.completes and run.sequence.export_from]
        layers = batch.layers if self._requests else ()
        self._slots = {layer: [_slots(request, layer, block_size) for request in self._requests] for layer in layers}

    @property
    def slots(self) -> tuple[numpy.ndarray, ...]:
        """For each layer of the batch, unless nothing is exported."""
        return tuple(numpy.concatenate(by_request) for by_request in self._slots.values())

    def send(self, layer: int, kv: Tensor) -> None:
        download = Download([kv])
        start = 0
        for request, slots in zip(self._requests, self._slots[layer], strict=True):
            self._outbox.put(request, LayerKV(download, slice(start, start + len(slots))))
            start += len(slots)
        self._outbox.flush()


def _slots(request: Request, layer: int, block_size: int) -> numpy.ndarray:
    assert request.export_from
    table = request.blocks
    memory = slots_of(table.memory_blocks, block_size, 0, table.memory_lengths[layer])
    tokens = slots_of(table.token_blocks, block_size, request.export_from[layer], len(request.tokens))
    return numpy.concatenate([memory, tokens])
