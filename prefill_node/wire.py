"""Between protobuf and a prefill node."""

import torch

from msa_core.engine.request import LayerKV
from msa_core.errors import InvalidArgument
from msa_core.kernels.quantization import dequantize, quantize
from msa_core.proto import node
from msa_core.routing import Reductions, hits_of
from msa_core.transport.tensors import pack
from prefill_node.routing.memory import Memory


def read_prompts_memory(prompt: node.Prompt) -> Memory:
    memory = read_memory(prompt.memory)
    length = len(prompt.token_ids)
    can_route = memory.routing_indices and all(0 <= index < length for index in memory.routing_indices)
    if not memory.given and not can_route:
        raise InvalidArgument(f"routing needs at least one token, at indices below {length}")
    return memory


def read_memory(message: node.Memory) -> Memory:
    given = {selection.layer: hits_of(selection) for selection in message.given}
    if given and set(given) != set(message.layers):
        raise InvalidArgument("given selections must cover exactly the memory layers")
    if not given and message.top_k < 1:
        raise InvalidArgument(f"top_k must be 1 or more, not {message.top_k}")
    return Memory(
        bank=message.bank,
        shards=list(message.shards),
        version=message.version,
        layers=tuple(sorted(set(message.layers))),
        top_k=message.top_k,
        reductions=Reductions().overridden_by(message.reductions),
        routing_indices=list(message.routing_indices),
        given=given,
        allowed=message.allowed if message.HasField("allowed") else None,
    )


def read_held_tokens(message: node.PrefillRequest, layers: int) -> list[int]:
    held = list(message.held_tokens) or [0] * layers
    length = len(message.prompt.prefix_ids) + len(message.prompt.token_ids)
    if len(held) != layers or not all(0 <= count < length for count in held):
        raise InvalidArgument(f"held_tokens needs a count below {length} for each layer")
    return held


def layer_messages(layer: LayerKV, int8: bool, dtype: torch.dtype) -> list[node.PrefillResponse]:
    """As the decode node's pool holds KV: in int8, or else in `dtype`. It waits for the device."""
    [batch] = layer.download.wait()
    kv = batch[layer.rows]
    if int8 != (kv.dtype == torch.int8):
        kv = quantize(kv) if int8 else dequantize(kv, dtype)
    return pack(node.PrefillResponse(), [kv])
