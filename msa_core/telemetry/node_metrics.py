"""Nodes' statuses as Prometheus metrics. Where vLLM has a metric, ours has its name after `msa_`."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from msa_core.proto import api

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BOTH, _PREFILL, _DECODE, _MEMORY = ("prefill", "decode"), ("prefill",), ("decode",), ("memory",)
# By name: the roles that have it, the status's field or a function of it, and what it means. Counters end in _total.
_METRICS: dict[str, tuple[tuple[str, ...], str | Callable[[api.NodeStatus], float], str]] = {
    "node_healthy": ((*_BOTH, *_MEMORY), lambda node: not node.problem, "1 while its engine runs."),
    "num_requests_running": (_BOTH, "requests_running", "Requests being computed."),
    "num_requests_waiting": (_BOTH, "requests_waiting", "Requests in the queue."),
    "kv_cache_usage_perc": (
        _BOTH,
        lambda node: node.kv_blocks_in_use / max(1, node.kv_blocks_total),
        "The share of the pool that running requests hold, from 0 to 1.",
    ),
    "saturation": (_BOTH, "stats.saturation", "How hard it is pressed. Above 1, requests queue or slow down."),
    "cache_bytes": (_BOTH, "stats.cache_bytes", "KV kept for reuse."),
    "prefix_cache_queries_total": (_BOTH, "stats.prefix_cache_queries", "Slots that could have been cached."),
    "prefix_cache_hits_total": (_BOTH, "stats.prefix_cache_hits", "Slots that were."),
    "engine_steps_total": (_BOTH, "stats.steps", "Forward passes for requests."),
    "batched_requests_total": (_BOTH, "stats.batched_requests", "The requests in each of them, summed."),
    "batch_fill": (_BOTH, "stats.batch_fill", "The last step's requests, as a share of --max-num-seqs."),
    "requests_shed_total": (_BOTH, "stats.requests_shed", "Requests refused because a step ran out of memory."),
    "num_preemptions_total": (
        _DECODE,
        lambda node: node.stats.swaps + node.stats.recomputes,
        "Requests that lost their blocks to others.",
    ),
    "spec_decode_num_draft_tokens_total": (_DECODE, "stats.draft_tokens", "Tokens that were guessed ahead."),
    "spec_decode_num_accepted_tokens_total": (_DECODE, "stats.accepted_tokens", "Those that were right."),
    "handoff_bytes_total": (_DECODE, "stats.handoff_bytes", "KV received from prefill nodes."),
    "hedged_reads_total": (_PREFILL, "stats.hedged_reads", "Reads that also went to a second replica."),
    "shared_cache_errors_total": (_PREFILL, "stats.shared_cache_errors", "Failed calls to the shared cache."),
    "shard_chunks": (_MEMORY, "chunks", "Chunks that the replica holds."),
    "shard_bytes": (_MEMORY, "memory_stats.segment_bytes", "Its segments' size on disk."),
    "routing_queries_total": (_MEMORY, "memory_stats.queries", "Queries scored, one for each request and layer."),
    "routing_scans_total": (_MEMORY, "memory_stats.scans", "Passes over the keys, which waiting queries share."),
    "routing_scan_seconds_total": (_MEMORY, "memory_stats.scan_seconds", "Time spent scoring them."),
    "fetch_bytes_total": (_MEMORY, "memory_stats.fetch_bytes", "Pooled K/V sent to prefill nodes."),
}


class NodeMetrics:
    """`node` is empty where a node reports itself, and its address where a gateway reports for it."""

    def __init__(self, nodes: Sequence[api.NodeStatus]) -> None:
        self._nodes = nodes

    def collect(self) -> Iterator[Metric]:
        for name, (roles, source, help) in _METRICS.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"msa_{name}", help, labels=("role", "node", "shard"))
            read = attrgetter(source) if isinstance(source, str) else source
            for node in (node for node in self._nodes if node.role in roles):
                family.add_metric((node.role, node.address, str(node.shard) * node.HasField("shard")), read(node))
            if family.samples:
                yield family


def exposition(nodes: Sequence[api.NodeStatus]) -> bytes:
    """With this process's own metrics."""
    registry = CollectorRegistry()
    registry.register(NodeMetrics(nodes))
    ProcessCollector(registry=registry)
    return generate_latest(registry)
