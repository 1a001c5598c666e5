"""Prefill nodes that encode without computing."""

import asyncio
import math

import torch

from prefill_node.encoding.encoder import Encoded


def simulate_encoding(node, tokens_per_second):
    """The node sleeps for as long as it would compute, and gives random states. Returns each stretch's tokens."""
    stretches, device = [], asyncio.Lock()
    config, checkpoint = node.engine.model.decoder.config, node.engine.model.checkpoint
    layers = checkpoint.native.layers

    def states(tokens):
        shape = (len(layers), math.ceil(tokens / checkpoint.chunk_tokens))
        return Encoded(torch.randn(*shape, config.kv_heads, config.head_dim), torch.randn(*shape, *config.slot_shape))

    async def encode(request):
        lengths = {number: len(content.token_ids) for number, content in request.passages.items()}
        stretches.append(sum(lengths.values()))
        async with device:
            await asyncio.sleep(sum(lengths.values()) / tokens_per_second)
        return layers, {number: states(tokens) for number, tokens in lengths.items()}

    node._encode = encode
    return stretches
