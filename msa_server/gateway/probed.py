"""A gateway as its probes and Prometheus see it."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from msa_core.telemetry.node_metrics import exposition
from msa_server.gateway.app import Gateway
from msa_server.gateway.catalog.topology import State

_ROLES = ("memory", "prefill", "decode")
_PROBE_SECONDS = 1


class ProbedGateway:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def is_live(self) -> bool:
        return True

    async def is_ready(self) -> bool:
        """Once it has started, a missing node doesn't count: callers are better told of it than turned away."""
        return not self._gateway.starting and not self._gateway.draining

    async def metrics(self) -> bytes:
        gateway = self._gateway
        if gateway.owns_nodes:
            with contextlib.suppress(TimeoutError):  # A silent node keeps its last report.
                await asyncio.wait_for(gateway.models.probe(), _PROBE_SECONDS)
        nodes = [member.status for member in gateway.models.members] if gateway.owns_nodes else []
        return generate_latest(gateway.monitor.registry) + generate_latest(self) + exposition(nodes)

    def collect(self) -> Iterator[Metric]:
        gateway, cluster = self._gateway, self._gateway.cluster
        shards = [shard for shard, record in cluster.shards.items() if record.state != State.DRAINED]
        lags = sum((Counter(state.lags) for state in gateway.models.current.indexer.active()), Counter[int]())
        yield GaugeMetricFamily("msa_gateway_ready", "1 while every role and shard can serve.", gateway.ready)
        yield GaugeMetricFamily(
            "msa_requests_in_flight", "Of those that --max-requests limits.", gateway.requests.count
        )
        states = [state for serving in gateway.models.all for state in serving.indexer.active()]
        stuck = sum(bool(state.trouble.error or state.repair_trouble.error) for state in states)
        new = gateway.models.next
        change = gateway.models.change
        is_down = bool(change and change.is_under_way and (not new or new.cluster.gap()))
        yield GaugeMetricFamily("msa_next_model_down", "1 while a model that was added can't answer.", is_down)
        yield GaugeMetricFamily("msa_banks_stuck", "Banks whose encoding or repair is failing.", stuck)
        yield _by("role", "healthy_nodes", "Nodes that it can use.", {r: len(cluster.healthy(r)) for r in _ROLES})
        replicas = {str(shard): len(cluster.healthy("memory", shard)) for shard in shards}
        yield _by("shard", "shard_healthy_replicas", "Replicas that it can use.", replicas)
        behind = {str(shard): lags[shard] for shard in shards}
        yield _by("shard", "shard_lag", "Changes in the banks' logs that the slowest healthy replica lacks.", behind)


def _by(label: str, name: str, help: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(f"msa_{name}", help, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
