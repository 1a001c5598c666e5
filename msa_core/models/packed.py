"""Runs a model on packed sequences with no KV cache, a layer at a time and on all of a node's ranks."""

from itertools import accumulate

import numpy
import torch
from torch import Tensor

from msa_core.attention.metadata import PackedMetadata
from msa_core.distributed.exchange import gather_heads
from msa_core.layers.attention import PackedAttention
from msa_core.layers.lora import NO_ADAPTER
from msa_core.models.interface import Tokens
from msa_core.models.loader import Model
from msa_core.transport.staging import upload_arrays


def embed(model: Model, token_ids: list[int]) -> Tensor:
    [ids] = upload_arrays([numpy.array(token_ids, numpy.int32)], model.decoder.device)
    return model.decoder.embed(ids)


def run_layer(model: Model, layer: int, lengths: list[int], gather_kv: bool, hidden: Tensor | None) -> list[Tensor]:
    """The layer's output, which overwrites `hidden`, and with `gather_kv` its KV. Each sequence starts at position 0.

    Here and below, only the first rank has `hidden`.
    """
    decoder, group = model.decoder, model.group
    with group.together("run_layer", layer, lengths, gather_kv):
        arrays = [positions_of(lengths), numpy.array([0, *accumulate(lengths)], numpy.int32)]
        positions, starts = upload_arrays(arrays, decoder.device)
        attention = PackedAttention(model.attention, PackedMetadata(starts, lengths))

        def run(hidden: Tensor, layers: range) -> Tensor:
            return decoder.forward(hidden, Tokens(positions), layers, attention)

        hidden = group.pipeline(_or_empty(model, hidden, len(positions)), range(layer, layer + 1), run)
        if not gather_kv:
            return [hidden]
        return [hidden, _all_heads(model, layer, attention.seen.get(layer), len(hidden), of_kv=True)]


def project(
    model: Model, layer: int, positions: numpy.ndarray, adapter_id: int, hidden: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The `q` and `kv` that the layer would attend with, in all heads."""
    decoder, group = model.decoder, model.group
    with group.together("project", layer, positions, adapter_id):
        at, adapter_ids = upload_arrays([positions, numpy.full_like(positions, adapter_id)], decoder.device)
        tokens = Tokens(at, None if adapter_id == NO_ADAPTER else adapter_ids)
        hidden = _or_empty(model, hidden, len(positions))
        group.hand_over(hidden, 0, group.mesh.ranks_with(layer))
        q, kv = decoder.project(layer, hidden, tokens) if layer in group.stage.layers else (None, None)
        rows = len(hidden)
        return _all_heads(model, layer, q, rows, of_kv=False), _all_heads(model, layer, kv, rows, of_kv=True)


def positions_of(lengths: list[int]) -> numpy.ndarray:
    return numpy.concatenate([numpy.arange(length, dtype=numpy.int32) for length in lengths])


def _or_empty(model: Model, hidden: Tensor | None, rows: int) -> Tensor:
    return model.empty_hidden(rows) if hidden is None else hidden


def _all_heads(model: Model, layer: int, own: Tensor | None, rows: int, of_kv: bool) -> Tensor:
    if model.group.size == 1 and own is not None:
        return own
    config = model.decoder.config
    shape = config.slot_shape if of_kv else (config.heads, config.head_dim)
    whole = torch.empty(rows, *shape, dtype=model.decoder.dtype, device=model.decoder.device)
    return gather_heads(model.group, layer, own, whole, of_kv)
