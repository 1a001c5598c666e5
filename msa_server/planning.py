"""How much memory and disk a model and a bank need, and how many nodes. It is arithmetic, and measures nothing."""

import math
from dataclasses import dataclass, replace
from typing import Any

from msa_core.checkpoint import Architecture
from msa_core.checkpoint.config import DecoderConfig
from msa_core.checkpoint.folder import read_architecture
from msa_core.distributed.partition import Partition
from msa_core.errors import InvalidArgument
from msa_core.settings import GPU_KV_UTILIZATION, ROUTING_BYTES_PER_CHUNK, NodeSettings
from msa_server.gateway.catalog.bank_settings import BankSettings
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
# The MSA paper's bank of 100M tokens has about 962,000 documents.
PAPER_DOCUMENT_TOKENS = 104
_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
# A process with torch loaded, and one without.
_NODE_BYTES, _GATEWAY_BYTES = 10**9, 3 * 10**8
# Some four characters, kept in the document and in its passage, and their rows.
_CATALOG_TOKEN_BYTES = 10
# With the default models of an adapted bank: a passage's key, and the models themselves on a prefill node.
ENCODER_KEY_WIDTH = 384
_ENCODER_KEY_BYTES = ENCODER_KEY_WIDTH * 4
_ENCODERS_BYTES = 15 * 10**8
# A term takes eight bytes, and about every second token gives one.
_TERM_BYTES_PER_TOKEN = 4
# A compaction writes a segment before it deletes the old ones.
_DISK_MARGIN = 1.25


@dataclass(frozen=True)
class Demand:
    tokens: int
    documents: int
    replicas: int
    # Requests that decode at once, and the tokens that each holds.
    concurrency: int
    request_tokens: int
    # The devices that a node spans. None: the fewest that hold the weights and one request.
    prefill_tp: int | None = None
    decode_tp: int | None = None


@dataclass(frozen=True)
class Machine:
    # None without an accelerator.
    device_bytes: int | None
    host_bytes: int


@dataclass(frozen=True)
class Role:
    """The bytes are each node's. Of a node that spans devices, `device_bytes` are those of the fullest."""

    role: str
    nodes: int
    device_bytes: int
    host_bytes: int
    disk_bytes: int
    tp: int = 1


@dataclass(frozen=True)
class Plan:
    model: str
    dtype: str
    tokens: int
    documents: int
    chunks: int
    routing_key_bytes: int
    pooled_kv_bytes: int
    bank_bytes: int
    weight_bytes: int
    shards: int
    replicas: int
    roles: list[Role]


@dataclass(frozen=True)
class _Footprint:
    """What a prefill or decode node holds, in bytes."""

    config: DecoderConfig
    number_bytes: int
    weights: int
    request_tokens: int

    def of_first_rank(self, tp: int) -> tuple[int, int]:
        """Its weights, and its part of one request's KV. It alone has the embeddings and the routers."""
        own = Partition(0, tp).narrow(self.config)
        weights = self.weights - self.number_bytes * (self.config.parameters - own.parameters)
        return weights, self.request_tokens * own.depth * math.prod(own.slot_shape) * self.number_bytes

    def requests_within(self, memory: float, tp: int) -> int:
        weights, request = self.of_first_rank(tp)
        return int((memory - weights) * GPU_KV_UTILIZATION) // request


def find_architecture(model: str, revision: str | None) -> Architecture:
    return Architecture(MSA_4B, model) if model == CUDA_MODEL and not revision else read_architecture(model, revision)


def plan_for(model: Architecture, dtype: str, settings: BankSettings, demand: Demand, machine: Machine) -> Plan:
    config = DecoderConfig.of(model)
    if dtype == "auto":
        dtype = config.stored_dtype if machine.device_bytes else "float32"
    if dtype not in _BYTES:
        raise InvalidArgument(f"the dtype must be auto or one of {', '.join(_BYTES)}, not {dtype!r}")
    width, layers, slot = _BYTES[dtype], len(settings.router_layers), math.prod(config.slot_shape)
    if settings.adapted:
        chunks = _passages(demand, settings.passage_tokens)
        keys = chunks * _ENCODER_KEY_BYTES
        pooled = 0
        terms = demand.tokens * _TERM_BYTES_PER_TOKEN
    else:
        chunks = _chunks(demand, settings.passage_tokens, model.chunk_tokens)
        keys = chunks * layers * width * slot // 2
        pooled = 2 * keys
        terms = 0
    routers = layers * config.hidden_size * (config.heads + config.kv_heads) * config.head_dim
    weights = width * (config.parameters + routers * bool(model.native and model.native.decoupled))
    footprint = _Footprint(config, width, weights, demand.request_tokens)
    encoders = _ENCODERS_BYTES * settings.adapted

    # On a device, each key has a scale and an error bound in float32.
    on_device = keys + chunks * (8 * layers + ROUTING_BYTES_PER_CHUNK)
    shards, memory = _memory_nodes(
        keys, keys // (4 if settings.adapted else width), on_device, pooled + terms, demand.replicas, machine
    )
    decode_tp, per_node = _fit(footprint, demand.decode_tp, machine)
    decode_nodes = max(demand.replicas, math.ceil(demand.concurrency / per_node))
    pool = math.ceil(demand.concurrency / decode_nodes)
    # A prefill node's pool is as large as a decode node's, as far as its devices allow.
    prefill_tp, most = _fit(footprint, demand.prefill_tp, machine)
    prefill = _model_nodes("prefill", demand.replicas, prefill_tp, min(pool, most), footprint, machine)
    roles = [
        memory,
        replace(prefill, host_bytes=prefill.host_bytes + encoders),
        _model_nodes("decode", decode_nodes, decode_tp, pool, footprint, machine),
        Role("gateway", 1, 0, _GATEWAY_BYTES, weights + demand.tokens * _CATALOG_TOKEN_BYTES),
    ]
    sizes = (keys, pooled, keys + pooled + terms, weights)
    return Plan(model.name, dtype, demand.tokens, demand.documents, chunks, *sizes, shards, demand.replicas, roles)


def _passages(demand: Demand, passage_tokens: int) -> int:
    each = demand.tokens / demand.documents
    return demand.documents * math.ceil(each / (passage_tokens or each))


def _chunks(demand: Demand, passage_tokens: int, chunk_tokens: int) -> int:
    """Each passage is rounded up to whole chunks, and its last is on average half empty."""
    passages = _passages(demand, passage_tokens)
    return math.ceil(max(passages, (demand.tokens + passages * (chunk_tokens - 1) / 2) / chunk_tokens))


def _memory_nodes(
    keys: int, rounded: int, on_device: int, pooled: int, replicas: int, machine: Machine
) -> tuple[int, Role]:
    """Keys must fit on the device. Pooled K/V are read from disk, and are fast if the host can cache them.

    A CPU holds the keys `rounded` to int8, which it also keeps on disk.
    """
    host_room = _room("host memory", machine.host_bytes - _NODE_BYTES)
    if machine.device_bytes:
        shards = math.ceil(max(on_device / _usable(machine), pooled / host_room))
        device, host, stored = on_device, pooled, keys + pooled
    else:
        shards = math.ceil((rounded + pooled) / host_room)
        device, host, stored = 0, rounded + pooled, keys + rounded + pooled
    disk = math.ceil(stored * _DISK_MARGIN / shards)
    return shards, Role("memory", shards * replicas, device // shards, _NODE_BYTES + host // shards, disk)


def _fit(footprint: _Footprint, tp: int | None, machine: Machine) -> tuple[int, int]:
    """The devices that a node spans, and the requests that it then has room for."""
    if not machine.device_bytes:
        if tp not in (None, 1):
            raise InvalidArgument("the ranks of a node on CPUs share its memory, so plan it with one")
        return 1, _room("host memory", footprint.requests_within(_usable(machine), 1))
    heads = footprint.config.heads
    if tp is None:
        most = footprint.config.kv_heads  # Further ranks would repeat KV.
        tp = next((each for each in range(1, most) if footprint.requests_within(_usable(machine), each) > 0), most)
    if tp > heads:
        raise InvalidArgument(f"a node can't span {tp} devices, since the model has {heads} attention heads")
    return tp, _room("device memory", footprint.requests_within(_usable(machine), tp))


def _model_nodes(role: str, nodes: int, tp: int, requests: int, footprint: _Footprint, machine: Machine) -> Role:
    weights, request = footprint.of_first_rank(tp)
    held = weights + math.ceil(requests * request / GPU_KV_UTILIZATION)
    # On the way to a device, the weights pass through the host.
    device, host = (held, footprint.weights) if machine.device_bytes else (0, held)
    return Role(role, nodes, device, tp * _NODE_BYTES + host, footprint.weights, tp)


def _usable(machine: Machine) -> float:
    """The bytes that a node may fill: of each device, or without one of the host."""
    if machine.device_bytes:
        return machine.device_bytes * NodeSettings.memory_fraction
    return machine.host_bytes - _NODE_BYTES


def _room(where: str, amount: int) -> int:
    if amount < 1:
        raise InvalidArgument(f"that is too little {where} for a node with the weights and one request")
    return amount
