"""The public calls that change the cluster's shards."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from msa_core.errors import InvalidArgument, Mismatch, quoted
from msa_core.proto import api
from msa_server import limits
from msa_server.gateway.catalog import topology
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.dialects import EVERYTHING
from msa_server.gateway.catalog.topology import State
from msa_server.gateway.changing.models import ServedModels
from msa_server.gateway.nodes.cluster import Cluster

# Starts a shard's memory nodes, and returns their addresses.
StartShard: TypeAlias = Callable[[int], Awaitable[list[str]]]


class ShardCalls:
    def __init__(self, catalog: Database, models: ServedModels, start_shard: StartShard | None) -> None:
        """`start_shard` is given by a launcher that can start nodes."""
        self._catalog = catalog
        self._models = models
        self._start_shard = start_shard
        self._adding_shard = asyncio.Lock()

    @property
    def _cluster(self) -> Cluster:
        return self._models.current.cluster

    async def add_shard(self, request: api.AddShardRequest) -> api.AddShardResponse:
        async with self._adding_shard:
            shard = await (self._shard_of(request.nodes) if request.nodes else self._unused_shard())
            await self._catalog.write(EVERYTHING, topology.add, shard, list(request.nodes))
        return api.AddShardResponse(shard=await self._await(shard, State.JOINING, State.ACTIVE, request.background))

    async def drain_shard(self, request: api.DrainShardRequest) -> api.DrainShardResponse:
        if not request.HasField("shard"):
            raise InvalidArgument("name the shard to drain")
        await self._catalog.write(EVERYTHING, topology.drain, request.shard)
        status = await self._await(request.shard, State.DRAINING, State.DRAINED, request.background)
        return api.DrainShardResponse(shard=status)

    def statuses(self) -> list[api.ShardStatus]:
        cluster = self._cluster
        return [
            api.ShardStatus(
                shard=shard,
                state=f"SHARD_STATE_{record.state.name}",
                chunks=record.chunks,
                healthy_replicas=len(cluster.healthy("memory", shard)),
            )
            for shard, record in cluster.shards.items()
        ]

    async def _await(self, shard: int, passing: State, goal: State, background: bool) -> api.ShardStatus:
        async def done() -> bool:
            state = (await self._catalog.read(topology.read))[shard].state
            if state not in (passing, goal):
                raise Mismatch(f"shard {shard} is now {state}, at somebody else's request")
            return state == goal

        await self._cluster.probe()
        with self._models.held() as serving:
            serving.keeper.rounds.wake()
            if not background:
                await serving.keeper.until(done, f"shard {shard} is still {passing}")
                await self._cluster.probe()
        return next(status for status in self.statuses() if status.shard == shard)

    async def _shard_of(self, addresses: Sequence[str]) -> int:
        limits.require_between("the number of a shard's nodes", len(addresses), 1, limits.REPLICAS)
        shards = set()
        for address in addresses:
            limits.require_short("a node's address", address, limits.NAME_CHARACTERS)
            status = await self._cluster.identify(address)
            if status.role != "memory":
                raise InvalidArgument(f"{quoted(address)} is a {status.role} node, not a memory node")
            shards.add(status.shard)
        if len(shards) > 1:
            raise InvalidArgument(f"these nodes serve the shards {sorted(shards)}; add one shard at a time")
        return shards.pop()

    async def _unused_shard(self) -> int:
        cluster = self._cluster
        await cluster.probe()
        taken = {shard for shard, record in cluster.shards.items() if record.state in (State.JOINING, State.ACTIVE)}
        if spare := {member.status.shard for member in cluster.healthy("memory")} - taken:
            return min(spare)
        shard = min(set(range(len(taken) + 1)) - taken)
        if self._start_shard is None:
            raise InvalidArgument(f"start `msa node memory --shard {shard}` first, and give its address with --nodes")
        cluster.meet(await self._start_shard(shard))
        return shard
