"""A native checkpoint of any shape with random weights, written once into the cache folder."""

import hashlib
import json
import math
import random
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.device.workload import CHUNK_TOKENS, TOP_K, Shape
from benchmarks.serving import TINY

_CACHE = Path(__file__).parents[2] / ".cache" / "random-checkpoints"
# Matrices are cut from one pool of numbers, since drawing billions takes minutes. Its size is prime, so that the
# rows of a matrix that goes round it more than once still differ.
_POOL_SIZE = 4_194_301


def random_checkpoint(shape: Shape) -> Path:
    recipe = hashlib.sha256(f"{shape} {Path(__file__).read_text()}".encode()).hexdigest()[:12]
    folder = _CACHE / f"msa-{shape.layers}x{shape.hidden_size}-{recipe}"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            _write_config(partial, shape)
            _write_tokenizer(partial, shape)
            _write_weights(partial, shape)
            partial.rename(folder)
    return folder


def _write_config(folder: Path, shape: Shape) -> None:
    config = json.loads((TINY / "config.json").read_text())
    config.update(
        num_hidden_layers=shape.layers,
        max_window_layers=shape.layers,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.mlp_size,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        vocab_size=shape.vocabulary,
        torch_dtype="bfloat16",
    )
    config["msa_config"].update(
        router_layer_idx=",".join(map(str, shape.router_layers)),
        pooling_kernel_size=CHUNK_TOKENS,
        doc_top_k=TOP_K,
        top_k_docs=TOP_K,
    )
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    shutil.copy(TINY / "generation_config.json", folder)


def _write_tokenizer(folder: Path, shape: Shape) -> None:
    """The tiny checkpoint's, with a made-up word for each further id, so that every token has text to stream."""
    tokenizer = json.loads((TINY / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary.update({token["content"]: token["id"] for token in tokenizer["added_tokens"]})
    vocabulary.update({f"Ġw{index}": index for index in range(len(vocabulary), shape.vocabulary)})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(TINY / "tokenizer_config.json", folder)


def _write_weights(folder: Path, shape: Shape) -> None:
    pool = torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(0)).bfloat16()
    files = {}
    for index, sizes in enumerate(_sizes_by_file(shape)):
        file = f"model-{index:05}.safetensors"
        save_file({name: _weight(name, size, pool) for name, size in sizes.items()}, folder / file, {"format": "pt"})
        files.update(dict.fromkeys(sizes, file))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _weight(name: str, size: tuple[int, ...], pool: Tensor) -> Tensor:
    if len(size) == 1:
        return torch.ones(size, dtype=pool.dtype)
    count = math.prod(size)
    numbers = pool.roll(random.Random(name).randrange(len(pool))) * size[1] ** -0.5
    return numbers[:count].repeat(-(-count // len(pool)))[:count].view(size)


def _sizes_by_file(shape: Shape) -> Iterator[dict[str, tuple[int, ...]]]:
    hidden = shape.hidden_size
    queries = shape.heads * shape.head_dim
    keys = shape.kv_heads * shape.head_dim
    yield {"model.embed_tokens.weight": (shape.vocabulary, hidden), "model.norm.weight": (hidden,)}
    plain = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.q_norm": (shape.head_dim,),
        "self_attn.k_norm": (shape.head_dim,),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (shape.mlp_size, hidden),
        "mlp.up_proj": (shape.mlp_size, hidden),
        "mlp.down_proj": (hidden, shape.mlp_size),
    }
    router = {"self_attn.router_q_proj.0": (queries, hidden), "self_attn.router_k_proj.0": (keys, hidden)}
    for layer in range(shape.layers):
        sizes = plain | router if layer in shape.router_layers else plain
        yield {f"model.layers.{layer}.{name}.weight": size for name, size in sizes.items()}
