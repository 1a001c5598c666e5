"""Between the first rank, which deals in whole tensors, and the ranks that hold their parts. All make each call."""

import numpy
import torch
from torch import Tensor

from msa_core.distributed.group import Group
from msa_core.distributed.partition import as_slice
from msa_core.kv.cache import KVCache


def gather_heads(group: Group, layer: int, own: Tensor | None, whole: Tensor, of_kv: bool) -> Tensor:
    """Fills the first rank's `whole` from the layer's ranks. Heads are the second dimension from the end."""
    mesh = group.mesh
    for rank in mesh.ranks_with(layer):
        partition = mesh.partition_of(rank)
        if of_kv and partition.repeats_kv(mesh.config):
            continue
        heads = as_slice(partition.kv_heads(mesh.config) if of_kv else partition.heads(mesh.config))
        if group.leads:
            share = whole[..., heads, :]
            share.copy_(group.receive(share.new_empty(share.shape), rank) if rank or own is None else own)
        elif rank == group.rank and own is not None:
            group.send(own, 0)
    return whole


def scatter_kv(group: Group, cache: KVCache, layer: int, slots: numpy.ndarray, kv: Tensor | None) -> None:
    """Puts the first rank's `kv` into these slots of a layer."""
    for rank in group.mesh.ranks_with(layer):
        part = group.mesh.part_of(rank)
        held = part.holds(slots)
        if kv is not None:
            share = kv[:, :, as_slice(part.heads)]
            if part.stripes > 1:
                share = share[torch.from_numpy(held)]
            if rank:
                group.send(share, rank)
            else:
                cache.fill(layer, slots[held], share)
        elif rank == group.rank:
            share = cache.kv.new_empty(int(held.sum()), *cache.kv.shape[3:])
            cache.fill(layer, slots[held], group.receive(share, 0))


def gather_kv(group: Group, cache: KVCache, layer: int, slots: numpy.ndarray) -> Tensor:
    """The reverse, for whole blocks. Only the first rank's result holds anything."""
    whole = cache.kv.new_empty(len(slots), *cache.layout.slot_shape)
    for rank, part in group.mesh.sources().items():
        if layer not in part.layers:
            continue
        share = whole[part.stripe :: part.stripes, :, as_slice(part.heads)]
        own_slots = slots[part.holds(slots)]
        if group.leads:
            share.copy_(group.receive(share.new_empty(share.shape), rank) if rank else cache.read(layer, own_slots))
        elif rank == group.rank:
            group.send(cache.read(layer, own_slots), 0)
    return whole
