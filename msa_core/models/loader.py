"""Puts a checkpoint on a device, ready for a prefill or a decode node."""

from collections.abc import Sequence
from dataclasses import dataclass

from msa_core.attention.choose import choose_attention
from msa_core.attention.interface import Attention, Packed
from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.config import DecoderConfig
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.distributed.group import Group
from msa_core.errors import InvalidArgument, NotFound
from msa_core.layers.adapter import open_adapters
from msa_core.layers.weights import Weights
from msa_core.models.compiled import CompiledLayer, CompiledStack
from msa_core.models.decoder import Decoder
from msa_core.models.layer import Layer
from msa_core.models.spread import Spread, SpreadLayer
from msa_core.runtime.device import dtype_name, pick_devices, pick_precision
from msa_core.settings import NodeSettings


class Share:
    """What one rank holds of the layers. A node of one rank holds all of them."""

    def __init__(self, checkpoint: Checkpoint, settings: NodeSettings, group: Group) -> None:
        self.group = group
        self.config = config = DecoderConfig.of(checkpoint)
        if group.part.degree > config.kv_heads:
            raise InvalidArgument(f"{checkpoint.name} has {config.kv_heads} KV heads, so no more ranks can share it")
        device = pick_devices(settings.device, group.part.degree)[group.part.rank]
        dtype, int8 = pick_precision(settings.dtype, settings.weights, config.stored_dtype, device)
        self.attention: Attention = choose_attention(
            settings.attention, device, dtype, config.head_dim, settings.block_size
        )
        adapters = open_adapters(settings.adapters, config)
        # Their digests, by name.
        self.adapters = {name: adapter.digest for name, adapter in adapters.items()}
        self.weights = weights = Weights(checkpoint, device, dtype, int8)
        each = [(config, weights, index, adapters.values(), group) for index in range(config.depth)]
        compiled = weights.kernels and group.part.degree == 1
        self.stack = CompiledStack([CompiledLayer(*layer) for layer in each]) if compiled else None
        self.layers: Sequence[Layer] = self.stack.layers if self.stack else [Layer(*layer) for layer in each]
        self.spread = Spread(group, config, self.layers, self.attention)


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    fingerprint: Fingerprint
    # These two work on all heads, however many ranks hold them.
    decoder: Decoder
    attention: Packed
    share: Share

    def require_adapter(self, digest: str) -> str:
        if digest and digest not in self.share.adapters.values():
            raise NotFound(f"this node hasn't loaded the adapter {digest[:12]}")
        return digest


def load_model(checkpoint: Checkpoint, settings: NodeSettings, group: Group | None = None) -> Model:
    """For a node's first rank, which also has the embeddings and the output head."""
    share = Share(checkpoint, settings, group or Group())
    config, whole = share.config, share.group.part.degree == 1
    layers = share.layers if whole else [SpreadLayer(share.spread, index) for index in range(config.depth)]
    fingerprint = Fingerprint.of(checkpoint, dtype_name(share.weights.dtype))
    decoder = Decoder(config, share.weights, layers)
    return Model(checkpoint, fingerprint, decoder, share.attention if whole else share.spread, share)
