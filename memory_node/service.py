"""The memory node's RPCs."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from memory_node.readiness import Readiness
from memory_node.scans import Scans
from memory_node.search import terms
from memory_node.storage.placement import Placement
from memory_node.storage.replica import Replica
from memory_node.storage.segment import Stamp
from memory_node.storage.shard import Shard
from memory_node.wire import queries_of, segment_of, term_query_of
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import Corrupt, InvalidArgument, MsaError, Unavailable, quoted
from msa_core.proto import api, node
from msa_core.routing import Hit, selection_of
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import Stream
from msa_core.runtime.device import memory_budget, pick_device
from msa_core.runtime.folders import PRIVATE_FILE, close_to_others, lack_of_space, make_private_folder
from msa_core.runtime.worker import Worker
from msa_core.settings import NodeSettings
from msa_core.telemetry.profiling import profiled
from msa_core.transport.exports import gather_exports
from msa_core.transport.interface import TransportOptions
from msa_core.transport.offers import Packed, receive
from msa_core.transport.receiver import Receiver
from msa_core.transport.sender import Sender
from msa_core.transport.tensors import tensor_of, unpack

_UUID = re.compile(r"[0-9a-f]{32}")


class MemoryNode:
    def __init__(
        self, data: Path, index: int, settings: NodeSettings, peers: Peers, transports: TransportOptions, worker: Worker
    ) -> None:
        device = pick_device(settings.device)
        self.replicas: dict[str, Replica] = {}
        self.readiness = Readiness()
        self.sender = Sender(transports)
        self.profile = partial(profiled, worker)
        self._receiver = Receiver(peers, transports)
        self._placement = Placement(settings, device, memory_budget(device, settings.memory_fraction))
        self._folder = data / f"shard-{index}"
        self._index = index
        self._setbacks = 0
        self._stats = api.MemoryStats()
        self._scans = Scans(self._stats)
        self._peers = peers
        self._worker = worker
        make_private_folder(self._folder)
        close_to_others(self._folder, *self._folder.rglob("*"))
        self._lock = FileLock(self._folder / "lock", mode=PRIVATE_FILE, thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise Unavailable(f"another process is serving {self._folder}; reach it with --server") from None

    async def load(self) -> None:
        """Reads every bank on its disk, so that a restarted node is ready only once it can answer."""
        for folder in self._folder.iterdir():
            if _UUID.fullmatch(folder.name):
                with contextlib.suppress(MsaError, OSError):  # Whoever asks for that bank hears why.
                    await self._replica(folder.name).load()

    async def close(self) -> None:
        for replica in list(self.replicas.values()):
            await replica.lock.acquire()
        self._lock.release()

    async def info(self, request: node.InfoRequest) -> node.InfoResponse:
        if request.HasField("caught_up_epoch"):
            self.readiness.hear(request.caught_up_epoch)
        self._stats.segment_bytes = sum(part.stored.size for r in self.replicas.values() for part in r.shard.parts)
        return node.InfoResponse(
            status=api.NodeStatus(
                role="memory",
                pid=os.getpid(),
                problem=self._worker.problem,
                device=str(self._placement.device),
                shard=self._index,
                chunks=sum(replica.shard.chunks for replica in self.replicas.values()),
                memory_stats=self._stats,
            ),
            epoch=self.readiness.epoch,
            setbacks=self._setbacks,
            warnings=filter(None, [lack_of_space(self._folder)]),
        )

    async def evict(self, request: node.EvictRequest) -> node.EvictResponse:
        return node.EvictResponse()  # It caches nothing.

    async def position(self, request: node.PositionRequest) -> node.PositionResponse:
        replica = await self._open(request.bank)
        position = replica.shard.position
        return node.PositionResponse(position=position, gap_end=replica.gap_end, mark=replica.shard.mark_at(position))

    async def append(self, requests: AsyncIterator[node.AppendRequest]) -> node.AppendResponse:
        head, tensors = await unpack(requests)
        return node.AppendResponse(position=await self._append(head.bank, head.stretch, head.layers, tensors))

    async def copy(self, request: node.CopyRequest) -> node.CopyResponse:
        numbers = [addition.number for addition in request.stretch.additions]
        found = await gather_exports(
            self._peers, request.bank, numbers, request.sources, partial(receive, self._receiver)
        )
        if any(number not in found.passages for number in numbers):
            return node.CopyResponse(incomplete=True)
        tensors = [tensor_of(raw) for number in numbers for raw in found.passages[number]]
        await self._append(request.bank, request.stretch, found.layers, tensors)
        return node.CopyResponse()

    async def export(self, request: node.ExportRequest) -> Stream[node.ExportResponse]:
        replica = await self._open(request.bank)
        found = await asyncio.shield(replica.export(request.numbers))
        head = node.ExportResponse(numbers=found, layers=replica.shard.layers)
        tensors = [tensor for own in found.values() for tensor in own]
        packed = await asyncio.to_thread(Packed, self.sender, head, tensors, request.pulls)
        async with contextlib.aclosing(packed.messages()) as messages:
            async for message in messages:
                yield message

    async def compact(self, request: node.CompactRequest) -> node.CompactResponse:
        replica = await self._open(request.bank)
        try:
            done = not await asyncio.shield(replica.compact(request.bank.horizon, request.thorough))
        except Corrupt:  # It has fallen back to before the damage.
            done = False
        sizes = [part.stored.size for part in replica.shard.parts]
        return node.CompactResponse(done=done, segments=len(sizes), bytes=sum(sizes))

    async def score(self, requests: AsyncIterator[node.ScoreRequest]) -> node.ScoreResponse:
        head, tensors = await unpack(requests)
        queries = queries_of(head, tensors)
        replica = await self._open_to_read(head.bank)
        with self._scans.waiting(replica.shard, head.layer, queries) as scan:
            rankings = await replica.read(scan)
        return node.ScoreResponse(selections=[selection_of(head.layer, hits) for hits in rankings])

    async def count(self, request: node.CountRequest) -> node.CountResponse:
        query = term_query_of(request)
        replica = await self._open_to_read(request.bank)
        counts = await replica.read(lambda shard: terms.count(shard.term_tables(query.version), query))
        return node.CountResponse(**counts._asdict())

    async def match(self, request: node.MatchRequest) -> node.MatchResponse:
        query = term_query_of(request.query)
        if len(request.weights) != len(query.terms) or not request.mean_length > 0 or request.top_k < 1:
            raise InvalidArgument("a match needs a weight for each term, a mean length and a positive top-k")

        def match(shard: Shard) -> list[Hit]:
            tables = shard.term_tables(query.version)
            return terms.match(tables, query, request.weights, request.mean_length, request.top_k)

        replica = await self._open_to_read(request.query.bank)
        return node.MatchResponse(selection=selection_of(0, await replica.read(match)))

    async def fetch(self, request: node.FetchRequest) -> Stream[node.FetchResponse]:
        def read(shard: Shard) -> Packed[node.FetchResponse]:
            found = shard.fetch(request.layer, [(p.number, p.version) for p in request.passages])
            return Packed(self.sender, node.FetchResponse(numbers=found), found.values(), request.pulls)

        packed = await (await self._open_to_read(request.bank)).read(read)
        self._stats.fetch_bytes += packed.size
        async with contextlib.aclosing(packed.messages()) as messages:
            async for message in messages:
                yield message

    async def drop(self, request: node.DropRequest) -> node.DropResponse:
        for uuid in request.uuids:
            await asyncio.shield(self._drop(uuid))
        return node.DropResponse()

    async def _drop(self, uuid: str) -> None:
        replica = self._replica(uuid)
        await replica.drop()
        if self.replicas.get(uuid) is replica:
            del self.replicas[uuid]

    def _count_setback(self) -> None:
        self._setbacks += 1

    async def _append(
        self, bank: node.Bank, stretch: node.Stretch, layers: Sequence[int], tensors: list[Tensor]
    ) -> int:
        segment = await asyncio.to_thread(segment_of, bank, stretch, layers, tensors)
        replica = await self._open(bank)
        await asyncio.shield(replica.append(segment))
        return replica.shard.position

    async def _open(self, bank: node.Bank) -> Replica:
        replica = self._replica(bank.uuid)
        if not replica.loaded:
            await asyncio.shield(replica.load())
        replica.shard.require_fingerprint(Fingerprint.from_proto(bank.fingerprint))
        return replica

    async def _open_to_read(self, bank: node.Bank) -> Replica:
        replica = await self._open(bank)
        replica.shard.require_history(Stamp(bank.visible.position, bank.visible.mark))
        return replica

    def _replica(self, uuid: str) -> Replica:
        if not _UUID.fullmatch(uuid):
            raise InvalidArgument(f"{quoted(uuid)} isn't a bank's UUID")
        if uuid not in self.replicas:
            name = f"shard {self._index}"
            self.replicas[uuid] = Replica(self._folder / uuid, name, self._placement, self._worker, self._count_setback)
        return self.replicas[uuid]
