"""The public calls on the nodes' KV caches."""

from msa_core.proto import api, node
from msa_core.runtime.tasks import all_of
from msa_server.gateway.api.requests import session_name
from msa_server.gateway.changing.models import ServedModels


class CacheCalls:
    def __init__(self, models: ServedModels) -> None:
        self._models = models

    async def get_cache_stats(self, request: api.GetCacheStatsRequest) -> api.GetCacheStatsResponse:
        await self._models.probe()
        hits = sum(serving.affinity.hits for serving in self._models.all)
        return api.GetCacheStatsResponse(
            prefill=self._total("prefill"), decode=self._total("decode"), affinity_hits=hits
        )

    async def reset_cache(self, request: api.ResetCacheRequest) -> api.ResetCacheResponse:
        for serving in self._models.all:
            await serving.nodes.evict(node.EvictRequest())
            serving.affinity.reset()
        return api.ResetCacheResponse()

    async def evict_session(self, request: api.EvictSessionRequest) -> api.EvictSessionResponse:
        eviction = node.EvictRequest(session=session_name(request.id))
        found = await all_of(serving.nodes.evict(eviction) for serving in self._models.all)
        return api.EvictSessionResponse(found=any(found))

    def _total(self, role: str) -> api.EngineStats:
        total = api.EngineStats()
        members = [member for serving in self._models.all for member in serving.cluster.healthy(role)]
        for member in members:
            for field, value in member.status.stats.ListFields():
                setattr(total, field.name, getattr(total, field.name) + value)
        total.prefix_cache_hit_rate = total.prefix_cache_hits / max(1, total.prefix_cache_queries)
        total.batch_fill /= max(1, len(members))
        total.saturation /= max(1, len(members))
        return total
