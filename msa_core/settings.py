"""What an operator can set on a node."""

from dataclasses import dataclass, replace

# Of what the weights leave of a GPU. The rest is for activations.
GPU_KV_UTILIZATION = 0.8
# What a memory node needs of a GPU for each chunk, beside its keys: its passage's row, and a pass's scores.
ROUTING_BYTES_PER_CHUNK = 384


@dataclass(frozen=True)
class NodeSettings:
    # With several ranks: the first of consecutive ones, or one for each with commas between.
    device: str = "auto"
    dtype: str = "auto"
    # auto, int8, int4 or full.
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
    # The URL of a Valkey or Redis server, or a folder.
    shared_cache: str | None = None
    # The most that such a folder holds.
    shared_cache_gb: float = 10.0
    # auto, shared, nixl or grpc.
    kv_transport: str = "auto"
    # How long KV may take to arrive, once it has been computed.
    transfer_seconds: float = 30.0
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
    # How many processes, each with a device, share each layer.
    tp: int = 1
    # Pipeline stages, each of `tp` processes.
    pp: int = 1
    # How many layers each stage has, with commas between. None: as even as can be.
    stage_layers: str | None = None
    # A layer's ranks share its KV by slots, and not by heads.
    stripe_kv: bool = False
    # Routing keys in memory: auto, int8 or full.
    key_dtype: str = "auto"
    # Approximate routing for large shards.
    routing_index: bool = False
    # Where a memory node keeps pooled K/V: device, host or auto.
    kv_placement: str = "auto"
    # The share of a GPU's memory that this node may fill.
    memory_fraction: float = 0.9
    # The bytes of host memory that a process sizes its pools within, such as its pod's request.
    memory_budget: int | None = None
    # None: torch's default, one per core.
    threads: int | None = None
    # Requests that may wait on a prefill or decode node.
    max_waiting: int = 1024
    # A node whose step takes longer reports itself unhealthy.
    stall_seconds: float = 120.0

    def for_another_model(self) -> "NodeSettings":
        """Without what was made for one model, or says how its layers are dealt out."""
        return replace(self, adapters=None, draft_model=None, stage_layers=None)
