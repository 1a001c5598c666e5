"""How much memory and disk a model and a bank need, and how many nodes. It is arithmetic, and measures nothing."""

import math
from dataclasses import dataclass
from typing import Any

from msa_core.checkpoint import Architecture
from msa_core.checkpoint.config import DecoderConfig
from msa_core.checkpoint.folder import read_architecture
from msa_core.errors import InvalidArgument
from msa_core.settings import GPU_KV_UTILIZATION, NodeSettings
from msa_server.gateway.bank_settings import BankSettings
from msa_server.launcher.defaults import CUDA_MODEL

# The published shape, so that it can be planned for where the hub is out of reach.
MSA_4B: dict[str, Any] = {
    "model_type": "msa",
    "num_hidden_layers": 36,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "msa_config": {
        "router_layer_idx": ",".join(map(str, range(18, 36))),
        "pooling_kernel_size": 64,
        "decouple_router": True,
        "head_reduce_method": "mean",
        "query_reduce_method": "max",
        "chunk_reduce_method": "max",
    },
}
_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
# A process with torch loaded, and one without.
_NODE_BYTES, _GATEWAY_BYTES = 10**9, 3 * 10**8
# Some four characters, kept in the document and in its passage, and their rows.
_CATALOG_TOKEN_BYTES = 10
# A compaction writes a segment before it deletes the old ones.
_DISK_MARGIN = 1.25


@dataclass(frozen=True)
class Demand:
    tokens: int
    # The mean. None is whole chunks, as the MSA paper counts.
    document_tokens: int | None
    replicas: int
    # Requests that decode at once, and the tokens that each holds.
    concurrency: int
    request_tokens: int


@dataclass(frozen=True)
class Machine:
    # None without an accelerator.
    device_bytes: int | None
    host_bytes: int


@dataclass(frozen=True)
class Role:
    """The bytes are each node's."""

    role: str
    nodes: int
    device_bytes: int
    host_bytes: int
    disk_bytes: int


@dataclass(frozen=True)
class Plan:
    model: str
    dtype: str
    tokens: int
    chunks: int
    routing_key_bytes: int
    pooled_kv_bytes: int
    bank_bytes: int
    weight_bytes: int
    shards: int
    replicas: int
    roles: list[Role]


def find_architecture(model: str, revision: str | None) -> Architecture:
    return Architecture(MSA_4B, model) if model == CUDA_MODEL and not revision else read_architecture(model, revision)


def plan_for(model: Architecture, dtype: str, settings: BankSettings, demand: Demand, machine: Machine) -> Plan:
    config = DecoderConfig.of(model)
    if dtype == "auto":
        dtype = config.stored_dtype if machine.device_bytes else "float32"
    if dtype not in _BYTES:
        raise InvalidArgument(f"the dtype must be auto or one of {', '.join(_BYTES)}, not {dtype!r}")
    width, layers, slot = _BYTES[dtype], len(settings.router_layers), math.prod(config.slot_shape)
    chunks = _chunks(demand, settings.passage_tokens, model.chunk_tokens)
    keys = chunks * layers * width * (settings.router_heads * settings.router_head_dim or slot // 2)
    pooled = chunks * layers * width * slot * settings.pooled_kv
    routers = layers * config.hidden_size * (config.heads + config.kv_heads) * config.head_dim
    weights = width * (config.parameters + routers * bool(model.native and model.native.decoupled))
    request = demand.request_tokens * config.depth * slot * width

    shards, memory = _memory_nodes(keys, keys // width, pooled, demand.replicas, machine)
    roles = [
        memory,
        _model_nodes("prefill", weights, request, 1, demand.replicas, machine),
        _model_nodes("decode", weights, request, demand.concurrency, demand.replicas, machine),
        Role("gateway", 1, 0, _GATEWAY_BYTES, weights + demand.tokens * _CATALOG_TOKEN_BYTES),
    ]
    sizes = (keys, pooled, keys + pooled, weights)
    return Plan(model.name, dtype, demand.tokens, chunks, *sizes, shards, demand.replicas, roles)


def _chunks(demand: Demand, passage_tokens: int, chunk_tokens: int) -> int:
    """A passage's last chunk is, on average, half empty."""
    each = demand.document_tokens
    passages = demand.tokens / each * math.ceil(each / (passage_tokens or each)) if each else 0
    return math.ceil(max(passages, (demand.tokens + passages * (chunk_tokens - 1) / 2) / chunk_tokens))


def _memory_nodes(keys: int, rounded: int, pooled: int, replicas: int, machine: Machine) -> tuple[int, Role]:
    """Keys must fit on the device. Pooled K/V are read from disk, and are fast if the host can cache them.

    A CPU holds the keys `rounded` to int8, which it also keeps on disk.
    """
    host_room = _room("host memory", machine.host_bytes - _NODE_BYTES)
    if machine.device_bytes:
        shards = math.ceil(max(keys / (machine.device_bytes * NodeSettings.memory_fraction), pooled / host_room))
        device, host, stored = keys, pooled, keys + pooled
    else:
        shards = math.ceil((rounded + pooled) / host_room)
        device, host, stored = 0, rounded + pooled, keys + rounded + pooled
    disk = math.ceil(stored * _DISK_MARGIN / shards)
    return shards, Role("memory", shards * replicas, device // shards, _NODE_BYTES + host // shards, disk)


def _model_nodes(role: str, weights: int, request: int, requests: int, least: int, machine: Machine) -> Role:
    usable = (machine.device_bytes or 0) * NodeSettings.memory_fraction or machine.host_bytes - _NODE_BYTES
    where = "device memory" if machine.device_bytes else "host memory"
    per_node = _room(where, int((usable - weights) * GPU_KV_UTILIZATION) // request)
    nodes = max(least, math.ceil(requests / per_node))
    held = weights + math.ceil(math.ceil(requests / nodes) * request / GPU_KV_UTILIZATION)
    # On the way to a device, the weights pass through the host.
    device, host = (held, weights) if machine.device_bytes else (0, held)
    return Role(role, nodes, device, _NODE_BYTES + host, weights)


def _room(where: str, amount: int) -> int:
    if amount < 1:
        raise InvalidArgument(f"that is too little {where} for a node with the weights and one request")
    return amount
