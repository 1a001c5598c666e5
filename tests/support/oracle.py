"""The tiny model's forward pass with no cache, no folding and none of the product's code."""

import torch
from safetensors.torch import load_file

from tests.support import tiny

_WEIGHTS = load_file(tiny.MODEL / "model.safetensors")
_HEAD_DIM, _GROUP, _THETA = 32, 2, 5e6


def _norm(x, name):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * _WEIGHTS[f"{name}.weight"]


def _linear(x, name):
    return x @ _WEIGHTS[f"{name}.weight"].T


def _rotate(x, positions):
    angles = positions[:, None, None] / _THETA ** (torch.arange(0, _HEAD_DIM, 2) / _HEAD_DIM)
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def logits(token_ids, first_position, selections):
    """At every token, with the reference's prefix and its pooled K/V of `selections[layer]` in view."""
    memory, count = tiny.tensors("memory"), len(token_ids)
    positions = torch.arange(count) + float(first_position)
    x = _WEIGHTS["model.embed_tokens.weight"][token_ids]
    for layer in range(4):
        name = f"model.layers.{layer}"
        h = _norm(x, f"{name}.input_layernorm")
        q, k, v = (_linear(h, f"{name}.self_attn.{p}_proj").view(count, -1, _HEAD_DIM) for p in "qkv")
        q = _rotate(_norm(q, f"{name}.self_attn.q_norm"), positions)
        k = _rotate(_norm(k, f"{name}.self_attn.k_norm"), positions)
        if layer in selections:
            rows = torch.isin(memory["chunk_doc_id"], torch.tensor(selections[layer]))
            k, v = torch.cat([memory[f"layer{layer}.k"][rows], k]), torch.cat([memory[f"layer{layer}.v"][rows], v])
        k, v = torch.cat([memory[f"prefix.layer{layer}.k"], k]), torch.cat([memory[f"prefix.layer{layer}.v"], v])
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(_GROUP, 1)) / _HEAD_DIM**0.5
        hidden = torch.ones(count, len(k), dtype=torch.bool).triu(len(k) - count + 1)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        attended = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(_GROUP, 1))
        x = x + _linear(attended.flatten(1), f"{name}.self_attn.o_proj")
        h = _norm(x, f"{name}.post_attention_layernorm")
        gated = torch.nn.functional.silu(_linear(h, f"{name}.mlp.gate_proj")) * _linear(h, f"{name}.mlp.up_proj")
        x = x + _linear(gated, f"{name}.mlp.down_proj")
    return _linear(_norm(x, "model.norm"), "model.embed_tokens")
