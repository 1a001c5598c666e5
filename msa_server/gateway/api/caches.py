"""The public calls on the nodes' KV caches."""

from msa_core.proto import api, node
from msa_server.gateway.api.requests import session_name
from msa_server.gateway.nodes.affinity import Affinity
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.dispatch import Dispatcher


class CacheCalls:
    def __init__(self, cluster: Cluster, nodes: Dispatcher, affinity: Affinity) -> None:
        self._cluster = cluster
        self._nodes = nodes
        self._affinity = affinity

    async def get_cache_stats(self, request: api.GetCacheStatsRequest) -> api.GetCacheStatsResponse:
        await self._cluster.probe()
        return api.GetCacheStatsResponse(
            prefill=self._total("prefill"), decode=self._total("decode"), affinity_hits=self._affinity.hits
        )

    async def reset_cache(self, request: api.ResetCacheRequest) -> api.ResetCacheResponse:
        await self._nodes.evict(node.EvictRequest())
        self._affinity.reset()
        return api.ResetCacheResponse()

    async def evict_session(self, request: api.EvictSessionRequest) -> api.EvictSessionResponse:
        found = await self._nodes.evict(node.EvictRequest(session=session_name(request.id)))
        return api.EvictSessionResponse(found=found)

    def _total(self, role: str) -> api.EngineStats:
        total = api.EngineStats()
        members = self._cluster.healthy(role)
        for member in members:
            for field, value in member.status.stats.ListFields():
                setattr(total, field.name, getattr(total, field.name) + value)
        total.prefix_cache_hit_rate = total.prefix_cache_hits / max(1, total.prefix_cache_queries)
        total.batch_fill /= max(1, len(members))
        return total
