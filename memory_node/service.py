"""The memory node's RPCs."""

import asyncio
import os
import re
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path

from filelock import FileLock, Timeout

from memory_node.key_table import Query
from memory_node.placement import Placement
from memory_node.recovery import recover
from memory_node.segment import Addition, Removal, Segment, map_segment, write_segment
from memory_node.shard import Shard
from msa_core.device import memory_budget, pick_device
from msa_core.errors import InvalidArgument, Unavailable, quoted
from msa_core.fingerprint import Fingerprint
from msa_core.proto import api, node
from msa_core.routing import Reductions, selection_of
from msa_core.rpc.frames import pack, unpack
from msa_core.rpc.services import Stream
from msa_core.settings import NodeSettings
from msa_core.worker import Worker

_UUID = re.compile(r"[0-9a-f]{32}")


class MemoryNode:
    def __init__(self, data: Path, index: int, settings: NodeSettings, worker: Worker) -> None:
        device = pick_device(settings.device)
        self._placement = Placement(settings.kv_placement, device, memory_budget(device, settings.memory_fraction))
        self._folder = data / f"shard-{index}"
        self._index = index
        self._worker = worker
        self._shards: dict[str, Shard] = {}
        self._writing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self._folder / "lock", thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise Unavailable(f"another process is serving {self._folder}; reach it with --server") from None

    async def close(self) -> None:
        for lock in list(self._writing.values()):
            await lock.acquire()
        self._lock.release()

    async def info(self, request: node.InfoRequest) -> node.InfoResponse:
        return node.InfoResponse(
            status=api.NodeStatus(
                role="memory",
                pid=os.getpid(),
                device=str(self._placement.device),
                shard=self._index,
                chunks=sum(shard.chunks for shard in self._shards.values()),
            )
        )

    async def position(self, request: node.PositionRequest) -> node.PositionResponse:
        return node.PositionResponse(position=(await self._open(request.bank)).position)

    async def append(self, requests: AsyncIterator[node.AppendRequest]) -> node.AppendResponse:
        head, tensors = await unpack(requests)
        if len(tensors) != (1 + head.bank.pooled_kv if head.additions else 0):
            raise InvalidArgument(f"an append of {len(head.additions)} passages came with {len(tensors)} tensors")
        segment = Segment(
            head.after,
            head.through,
            Fingerprint.from_proto(head.bank.fingerprint),
            tuple(head.layers),
            [Addition(a.number, a.version, a.chunks) for a in head.additions],
            [Removal(r.number, r.version) for r in head.removals],
            *tensors,
        )
        shard = await self._open(head.bank)
        # Once begun it runs to its end, or the disk and the memory would disagree.
        await asyncio.shield(self._commit(head.bank.uuid, shard, segment))
        return node.AppendResponse(position=shard.position)

    async def score(self, requests: AsyncIterator[node.ScoreRequest]) -> node.ScoreResponse:
        head, tensors = await unpack(requests)
        if len(tensors) != len(head.queries):
            raise InvalidArgument(f"{len(head.queries)} queries came with {len(tensors)} tensors")
        queries = [
            Query(vectors, query.version, query.top_k, Reductions().overridden_by(query.reductions))
            for query, vectors in zip(head.queries, tensors, strict=True)
        ]
        shard = await self._open(head.bank)
        rankings = await self._worker.run(shard.score, head.layer, queries)
        return node.ScoreResponse(selections=[selection_of(head.layer, hits) for hits in rankings])

    async def fetch(self, request: node.FetchRequest) -> Stream[node.FetchResponse]:
        shard = await self._open(request.bank)

        def read() -> list[node.FetchResponse]:
            found = shard.fetch(request.layer, [(p.number, p.version) for p in request.passages])
            return pack(node.FetchResponse(numbers=found), found.values())

        for message in await self._worker.run(read):
            yield message

    async def drop(self, request: node.DropRequest) -> node.DropResponse:
        for uuid in request.uuids:
            folder = self._folder_of(uuid)
            async with self._writing[uuid]:
                if shard := self._shards.pop(uuid, None):
                    await self._worker.run(shard.release)
                if folder.exists():
                    await asyncio.to_thread(shutil.rmtree, folder)
        return node.DropResponse()

    def _folder_of(self, uuid: str) -> Path:
        if not _UUID.fullmatch(uuid):
            raise InvalidArgument(f"{quoted(uuid)} isn't a bank's UUID")
        return self._folder / uuid

    async def _commit(self, uuid: str, shard: Shard, segment: Segment) -> None:
        async with self._writing[uuid]:
            if segment.after != shard.position or self._shards.get(uuid) is not shard:
                return
            shard.check(segment)
            try:
                path = await asyncio.to_thread(write_segment, self._folder_of(uuid), segment)
            except OSError as error:
                raise Unavailable(f"can't write to {self._folder}: {error.strerror}") from None
            await self._worker.run(lambda: shard.apply(map_segment(path)))

    async def _open(self, bank: node.Bank) -> Shard:
        shard = self._shards.get(bank.uuid) or await asyncio.shield(self._load(bank.uuid))
        shard.require_fingerprint(Fingerprint.from_proto(bank.fingerprint))
        return shard

    async def _load(self, uuid: str) -> Shard:
        folder = self._folder_of(uuid)
        async with self._writing[uuid]:
            if uuid not in self._shards:
                shard = Shard(f"shard {self._index}", self._placement)
                for segment in await asyncio.to_thread(recover, folder):
                    await self._worker.run(shard.apply, segment)
                self._shards[uuid] = shard
            return self._shards[uuid]
