"""Puts a checkpoint on a device, ready for a prefill or a decode node."""

from dataclasses import dataclass

from msa_core.attention.choose import choose_attention
from msa_core.attention.interface import Attention
from msa_core.checkpoint import Checkpoint
from msa_core.device import dtype_name, pick_device, pick_precision
from msa_core.fingerprint import Fingerprint
from msa_core.model.config import DecoderConfig
from msa_core.model.decoder import Decoder
from msa_core.model.weights import Weights
from msa_core.settings import NodeSettings


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    fingerprint: Fingerprint
    decoder: Decoder
    attention: Attention


def load_model(checkpoint: Checkpoint, settings: NodeSettings) -> Model:
    config = DecoderConfig.of(checkpoint)
    device = pick_device(settings.device)
    dtype, int8 = pick_precision(settings.dtype, settings.weights, config.stored_dtype, device)
    attention = choose_attention(settings.attention, device, dtype, config.head_dim, settings.block_size)
    decoder = Decoder(config, Weights(checkpoint, device, dtype, int8))
    return Model(checkpoint, Fingerprint.of(checkpoint, dtype_name(dtype)), decoder, attention)
