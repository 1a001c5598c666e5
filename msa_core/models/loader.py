"""Puts a checkpoint on a device: all of it, or one rank's part."""

from dataclasses import dataclass
from functools import cached_property

import torch

from msa_core.attention.choose import choose_attention
from msa_core.attention.general import GeneralBackend
from msa_core.attention.interface import AttentionBackend
from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.config import DecoderConfig
from msa_core.checkpoint.families import VISION_TYPES
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.distributed.group import Group
from msa_core.distributed.mesh import Mesh
from msa_core.errors import NotFound, Unsupported
from msa_core.layers.adapter import Adapter, open_adapters
from msa_core.layers.lora import NO_ADAPTER
from msa_core.layers.weights import Weights
from msa_core.models.compiled import CompiledDecoder, CompiledLayer
from msa_core.models.interface import Decoder, MultiTokenPredictor, VisionEncoder
from msa_core.models.llama import LlamaDecoder, LlamaLayer
from msa_core.runtime.device import dtype_name, pick_device, pick_precision
from msa_core.settings import NodeSettings


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    decoder: Decoder
    attention: AttentionBackend
    group: Group
    # What the linear layers are rounded to, or 0.
    weight_bits: int
    # The LoRA adapters' digests, by name, in the order of their ids.
    adapters: dict[str, str]
    mtp: MultiTokenPredictor | None = None
    vision: VisionEncoder | None = None

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of(self.checkpoint, dtype_name(self.decoder.dtype))

    def empty_hidden(self, rows: int) -> torch.Tensor:
        decoder = self.decoder
        return torch.empty(rows, decoder.config.hidden_size, dtype=decoder.dtype, device=decoder.device)

    def adapter_id(self, digest: str) -> int:
        if not digest:
            return NO_ADAPTER
        if digest not in self.adapters.values():
            raise NotFound(f"this node hasn't loaded the adapter {digest[:12]}")
        return list(self.adapters.values()).index(digest)


def load_model(checkpoint: Checkpoint, settings: NodeSettings, group: Group | None = None) -> Model:
    """On the thread that will run it."""
    config = DecoderConfig.of(checkpoint)
    group = group or Group(Mesh.of(config, settings))
    device = pick_device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dtype, bits = pick_precision(settings.dtype, settings.weights, config.stored_dtype, device)
    attention = choose_attention(settings.attention, device, dtype, config.head_dim, settings.block_size)
    if config.general:
        from msa_core.models.general import GeneralDecoder  # Slow to import.

        if settings.adapters:
            raise Unsupported(f"{checkpoint.name} runs on the general path, which has no LoRA adapters")
        general = GeneralDecoder(checkpoint, config, Weights(checkpoint, device, dtype, bits))
        mtp = general if checkpoint.has_mtp else None
        vision = general if checkpoint.config["model_type"] in VISION_TYPES else None
        return Model(checkpoint, general, GeneralBackend(attention, config.general), group, bits, {}, mtp, vision)
    adapters = open_adapters(settings.adapters, config)
    decoder = _decoder(config, Weights(checkpoint, device, dtype, bits), list(adapters.values()), group)
    digests = {name: adapter.digest for name, adapter in adapters.items()}
    return Model(checkpoint, decoder, attention, group, bits, digests)


def _decoder(config: DecoderConfig, weights: Weights, adapters: list[Adapter], group: Group) -> Decoder:
    indices = group.stage.layers
    if weights.kernels and group.mesh.degree == 1:
        compiled = {index: CompiledLayer(config, weights, index, adapters, group) for index in indices}
        return CompiledDecoder(config, weights, compiled, group.leads)
    layers = {index: LlamaLayer(config, weights, index, adapters, group) for index in indices}
    return LlamaDecoder(config, weights, layers, group.leads)
