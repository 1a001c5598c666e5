"""Runs a model on packed sequences with no KV cache, a layer at a time and on all of a node's ranks."""

from itertools import accumulate

import numpy
from torch import Tensor

from msa_core.attention.metadata import PackedMetadata
from msa_core.layers.attention import PackedAttention
from msa_core.layers.lora import NO_ADAPTER
from msa_core.models.interface import Tokens
from msa_core.models.loader import Model
from msa_core.transport.staging import upload_arrays


def embed(model: Model, token_ids: list[int]) -> Tensor:
    [ids] = upload_arrays([numpy.array(token_ids, numpy.int32)], model.decoder.device)
    return model.decoder.embeddings.index_select(0, ids)


def run_layer(model: Model, layer: int, lengths: list[int], gather_kv: bool, hidden: Tensor | None) -> list[Tensor]:
    """The layer's output, which overwrites `hidden`, and with `gather_kv` its KV. Each sequence starts at position 0.

    Here and below, only the first rank has `hidden`.
    """
    decoder, group = model.decoder, model.group
    with group.together("run_layer", layer, lengths, gather_kv):
        arrays = [positions_of(lengths), numpy.array([0, *accumulate(lengths)], numpy.int32)]
        positions, starts = upload_arrays(arrays, decoder.device)
        attention = PackedAttention(model.attention, PackedMetadata(starts, lengths))
        hidden = decoder.forward(
            _shared(model, hidden, len(positions)), Tokens(positions), range(layer, layer + 1), attention
        )
        return [hidden, group.gather_heads(attention.seen[layer], decoder.config.kv_heads)] if gather_kv else [hidden]


def project(
    model: Model, layer: int, positions: numpy.ndarray, adapter_id: int, hidden: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The `q` and `kv` that the layer would attend with, in all heads."""
    decoder, group = model.decoder, model.group
    with group.together("project", layer, positions, adapter_id):
        at, adapter_ids = upload_arrays([positions, numpy.full_like(positions, adapter_id)], decoder.device)
        tokens = Tokens(at, None if adapter_id == NO_ADAPTER else adapter_ids)
        q, kv = decoder.project(layer, _shared(model, hidden, len(positions)), tokens)
        return group.gather_heads(q, decoder.config.kv_heads), group.gather_heads(kv, decoder.config.kv_heads)


def positions_of(lengths: list[int]) -> numpy.ndarray:
    return numpy.concatenate([numpy.arange(length, dtype=numpy.int32) for length in lengths])


def _shared(model: Model, hidden: Tensor | None, rows: int) -> Tensor:
    return model.group.broadcast(model.empty_hidden(rows) if hidden is None else hidden)
