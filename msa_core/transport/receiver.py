"""The receiving end of every transport: finds the best one that reaches each sender, and pulls tickets over it."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from cachetools import LRUCache

from msa_core.errors import Mismatch, Unavailable, Unsupported
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.runtime.tasks import queued
from msa_core.transport.cuda_ipc import CudaIpc
from msa_core.transport.interface import NAMES, Landing, Transport, TransportOptions, Unreadable
from msa_core.transport.nixl import Nixl
from msa_core.transport.rows import Rows
from msa_core.transport.sender import HOST
from msa_core.transport.shared_memory import SharedMemory
from msa_core.transport.slabs import PAGE_BYTES, Buffer, Slabs
from msa_core.transport.staging import Milestone
from msa_core.transport.streamed import Streamed

_MOST_LINKS = 1024


class Link(NamedTuple):
    transport: "node.Transport"
    # Why the last better one won't do.
    obstacle: str

    @property
    def name(self) -> str:
        return NAMES[self.transport]


@dataclass
class Pulled:
    bytes: int = 0
    # When it was reading, by `time.perf_counter`. The gaps are waits for pieces.
    spans: list[tuple[float, float]] = field(default_factory=list)


class Receiver:
    def __init__(self, peers: Peers, options: TransportOptions, device: torch.device = HOST) -> None:
        """Its pieces land on `device`."""
        self.options = options
        self._peers = peers
        self._device = device
        self._slabs = Slabs()
        self._links: LRUCache[str, asyncio.Task[Link]] = LRUCache(_MOST_LINKS)
        self._transports: dict[node.Transport, Transport] = {
            node.TRANSPORT_SHARED_MEMORY: SharedMemory(),
            node.TRANSPORT_NIXL: Nixl(peers, options),
            node.TRANSPORT_GRPC: Streamed(peers),
        }
        if device.type == "cuda":
            self._transports[node.TRANSPORT_CUDA_IPC] = CudaIpc()

    def link(self, address: str) -> "asyncio.Task[Link]":
        """The search for a transport to that sender, which all transfers share. It is begun again after a failure."""
        search = self._links.get(address)
        if search is None or (search.done() and (search.cancelled() or search.exception())):
            search = self._links[address] = asyncio.create_task(self._try_each(address))
            search.add_done_callback(lambda done: done.cancelled() or done.exception())  # Nobody may be waiting.
        return search

    async def require_wanted(self, address: str) -> None:
        link = await asyncio.shield(self.link(address))
        if self.options.wanted not in ("auto", link.name):
            del self._links[address]
            raise Mismatch(f"--kv-transport {self.options.wanted} can't reach {address}: {link.obstacle}")

    def buffer(self, size: int) -> Buffer:
        """For a piece that has no place in a pool. A network card may know its slab, so those are never trimmed."""
        return self._slabs.allocate(size, self._device)

    async def pull(self, address: str, ticket: str, pieces: int, locate: Callable[[node.Piece], Rows]) -> Pulled:
        """`locate` says where each piece goes. However this ends, nothing is written there afterwards."""
        link = await asyncio.shield(self.link(address))
        try:
            return await self._pull(
                address, node.PullRequest(transport=link.transport, ticket=ticket, pieces=pieces), locate
            )
        except (Unreadable, Unsupported, Unavailable) as error:
            self._links.pop(address, None)  # It may have come back as another process, with other transports.
            raise Unavailable(f"the KV transfer from {address} failed: {error}") from None

    async def _pull(self, address: str, request: node.PullRequest, locate: Callable[[node.Piece], Rows]) -> Pulled:
        pulled = Pulled()
        missing = request.pieces
        requests: asyncio.Queue[node.PullRequest | None] = asyncio.Queue()
        requests.put_nowait(request)
        async with aclosing(self._peers.transfer(address).pull(queued(requests))) as responses:
            async for response in responses:
                requests.put_nowait(node.PullRequest())  # The next response then travels while this one is read.
                began = time.perf_counter()
                landings = [Landing(piece, locate(piece)) for piece in response.pieces]
                await self._read(self._transports[request.transport], address, landings)
                missing -= len(landings)
                if not missing:
                    requests.put_nowait(None)
                pulled.bytes += sum(landing.rows.size for landing in landings)
                pulled.spans.append((began, time.perf_counter()))
        if missing:
            raise Unavailable(f"it ended {missing} piece(s) short")
        return pulled

    async def _read(self, transport: Transport, address: str, landings: list[Landing]) -> None:
        for piece, rows in landings:
            if piece.place.size != rows.size:
                raise Mismatch(f"{address} sent {piece.place.size} bytes of KV where {rows.size} belong")
        try:
            if filled := [landing for landing in landings if landing.rows.size]:
                async with asyncio.timeout(self.options.seconds):
                    await transport.read(address, filled)
        except TimeoutError:
            raise Unreadable(f"it took more than {self.options.seconds:g} s, or was never answered") from None

    async def _try_each(self, address: str) -> Link:
        """Only bytes that arrive show that a transport works: it may be on another host, or behind a firewall."""
        obstacle = ""
        for transport in self.options.allowed:
            if transport == node.TRANSPORT_GRPC:
                break
            try:
                if transport in self._transports:
                    await self._try(address, transport)
                    return Link(transport, obstacle)
            except (Unreadable, Unsupported) as error:
                obstacle = str(error)
        return Link(node.TRANSPORT_GRPC, obstacle)

    async def _try(self, address: str, transport: "node.Transport") -> None:
        echo = secrets.token_bytes(16)
        buffer = self.buffer(PAGE_BYTES)
        await Milestone(self._device).reached()
        await self._pull(address, node.PullRequest(transport=transport, pieces=1, echo=echo), lambda _: Rows.of(buffer))
        arrived = await asyncio.to_thread(lambda: bytes(buffer.bytes[: len(echo)].tolist()))
        if arrived != echo:
            raise Unreadable("other bytes arrived than were sent")
