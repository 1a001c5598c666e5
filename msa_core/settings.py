"""What an operator can set on a node."""

from dataclasses import dataclass

# Of what the weights leave of a GPU. The rest is for activations.
GPU_KV_UTILIZATION = 0.8
# What a memory node needs of a GPU for each chunk, beside its keys: its passage's row, and a pass's scores.
ROUTING_BYTES_PER_CHUNK = 384


@dataclass(frozen=True)
class NodeSettings:
    # With several ranks: the first of consecutive ones, or one for each with commas between.
    device: str = "auto"
    dtype: str = "auto"
    # auto, int8 or full.
    weights: str = "auto"
    attention: str = "auto"
    # None: the attention backend's own.
    block_size: int | None = None
    # None: `kv_utilization` of the free memory, and for that None is the device's default.
    kv_tokens: int | None = None
    kv_utilization: float | None = None
    # The share of a pool that admission leaves free.
    kv_watermark: float = 0.02
    # auto or int8.
    kv_dtype: str = "auto"
    # Host memory for preempted sequences. None: from what is free.
    swap_tokens: int | None = None
    prefix_cache: bool = True
    # The URL of a Valkey or Redis server.
    shared_cache: str | None = None
    # None: the device's default.
    step_tokens: int | None = None
    # The most requests that hold blocks at once, and so the largest batch.
    max_num_seqs: int = 256
    cuda_graphs: bool = True
    scheduling: str = "fcfs"
    # Guess tokens from the prompt, while that pays.
    speculation: bool = True
    # A smaller model with the same tokenizer, which guesses where the prompt doesn't help.
    draft_model: str | None = None
    # LoRA adapters, as NAME=FOLDER with commas between.
    adapters: str | None = None
    # How many processes, each with a device, share the layers.
    tp: int = 1
    # Routing keys in memory: auto, int8 or full.
    key_dtype: str = "auto"
    # Approximate routing for large shards.
    routing_index: bool = False
    # Where a memory node keeps pooled K/V: device, host or auto.
    kv_placement: str = "auto"
    # The share of a GPU's memory that this node may fill.
    memory_fraction: float = 0.9
    # None: torch's default, one per core.
    threads: int | None = None
    # Requests that may wait on a prefill or decode node.
    max_waiting: int = 1024
    # A node whose step takes longer reports itself unhealthy.
    stall_seconds: float = 120.0
