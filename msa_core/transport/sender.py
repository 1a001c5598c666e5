"""The sending end of every transport: keeps pieces under tickets, and serves the TransferService."""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from msa_core.errors import InvalidArgument, Unavailable, Unsupported
from msa_core.proto import node
from msa_core.rpc.services import Stream
from msa_core.transport import cuda_ipc, nixl, streamed
from msa_core.transport.interface import NAMES, TransportOptions, Unreadable
from msa_core.transport.slabs import PAGE_BYTES, Buffer, Slabs
from msa_core.transport.staging import Milestone, beside_compute

HOST = torch.device("cpu")
_READS_GPUS = (node.TRANSPORT_CUDA_IPC, node.TRANSPORT_NIXL)
# Up to here, protobuf's copies cost less than one more call.
_ENCLOSED_BYTES = 256 << 10


class Outgoing(NamedTuple):
    buffer: Buffer
    # The buffer is filled once the device has come so far.
    filled: Milestone
    # As in a Piece.
    layer: int = 0
    memory_slots: int = 0


@dataclass
class _Ticket:
    """Made by whichever comes first, a piece or the call that pulls it."""

    pieces: deque[Outgoing] = field(default_factory=deque)
    withdrawn: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def take(self) -> list[Outgoing]:
        """Waits for the first, and adds those that are there too."""
        while not self.pieces and not self.withdrawn:
            self.changed.clear()
            await self.changed.wait()
        if self.withdrawn:
            raise Unavailable("the KV was withdrawn before all of it had been pulled")
        taken = [self.pieces.popleft()]
        await taken[0].filled.reached()
        while self.pieces and self.pieces[0].filled.is_reached:
            taken.append(self.pieces.popleft())
        return taken


class Sender:
    def __init__(self, options: TransportOptions, device: torch.device = HOST) -> None:
        """On the event loop that serves it. Its pieces are on `device`."""
        self.slabs = Slabs()
        self.options = options
        self._device = device
        self._loop = asyncio.get_running_loop()
        self._tickets: defaultdict[str, _Ticket] = defaultdict(_Ticket)
        self._agent: nixl.Agent | None = None
        self._starting_agent = asyncio.Lock()

    def put(self, ticket: str, piece: Outgoing) -> None:
        """From any thread. It is kept until it has been pulled, or the ticket is withdrawn."""
        self._loop.call_soon_threadsafe(self._put, ticket, piece)

    def withdraw(self, ticket: str) -> None:
        """From any thread, after its last `put`."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._withdraw, ticket)

    async def pull(self, requests: AsyncIterator[node.PullRequest]) -> Stream[node.PullResponse]:
        request = await anext(requests, node.PullRequest())
        self._require_allowed(request.transport)
        ticket = await self._echo(request.echo) if request.echo else self._tickets[request.ticket]
        try:
            unread: deque[list[Outgoing]] = deque()  # It keeps their buffers.
            sent = 0
            while sent < request.pieces:
                unread.append([await self._within_reach(piece, request.transport) for piece in await ticket.take()])
                yield node.PullResponse(pieces=[_message(piece, request.transport) for piece in unread[-1]])
                sent += len(unread[-1])
                if await self._next_of(requests) is None:
                    raise Unavailable("the receiver left in the middle of a KV transfer")
                if len(unread) > 1:
                    unread.popleft()
            await self._next_of(requests)
        finally:
            self._withdraw(request.ticket)

    async def read(self, request: node.ReadRequest) -> Stream[bytes]:
        buffers = [self.slabs.find(place) for place in request.places]
        if not all(buffer.bytes.is_cpu for buffer in buffers):
            raise InvalidArgument("only the host's slabs can be read over gRPC")
        for message in streamed.messages_of(buffers):
            yield message

    async def write(self, request: node.WriteRequest) -> node.WriteResponse:
        self._require_allowed(node.TRANSPORT_NIXL)
        try:
            async with self._starting_agent:
                self._agent = self._agent or await asyncio.to_thread(nixl.Agent, self.options.loopback, receives=False)
            await self._agent.write([self.slabs.find(place) for place in request.places], request)
        except Unreadable as error:
            raise Unsupported(str(error)) from None
        return node.WriteResponse()

    def _put(self, name: str, piece: Outgoing) -> None:
        ticket = self._tickets[name]
        ticket.pieces.append(piece)
        ticket.changed.set()

    def _withdraw(self, name: str) -> None:
        if ticket := self._tickets.pop(name, None):
            ticket.pieces.clear()
            ticket.withdrawn = True
            ticket.changed.set()
            self.slabs.trim()

    def _require_allowed(self, transport: "node.Transport") -> None:
        if transport not in self.options.allowed:
            raise Unsupported(f"it doesn't offer {NAMES.get(transport, 'that transport')}")
        if transport == node.TRANSPORT_CUDA_IPC and self._device.type != "cuda":
            raise Unsupported("its KV isn't on a GPU")

    async def _echo(self, data: bytes) -> _Ticket:
        def fill() -> Outgoing:
            buffer = self.slabs.allocate(PAGE_BYTES, self._device)
            page = bytearray(data[:PAGE_BYTES].ljust(PAGE_BYTES, b"\0"))
            buffer.bytes.copy_(torch.frombuffer(page, dtype=torch.uint8))
            return Outgoing(buffer, Milestone(self._device))

        return _Ticket(deque([await asyncio.to_thread(fill)]))

    async def _within_reach(self, piece: Outgoing, transport: "node.Transport") -> Outgoing:
        """Brings it to the host, for a transport that can't read a GPU."""
        if piece.buffer.bytes.is_cpu or transport in _READS_GPUS:
            return piece

        def download() -> Outgoing:
            with beside_compute(self._device):
                buffer = self.slabs.allocate(piece.buffer.size, HOST)
                buffer.bytes.copy_(piece.buffer.bytes)
            return piece._replace(buffer=buffer)

        return await asyncio.to_thread(download)

    async def _next_of(self, requests: AsyncIterator[node.PullRequest]) -> node.PullRequest | None:
        try:
            async with asyncio.timeout(self.options.seconds):
                return await anext(requests, None)
        except TimeoutError:
            raise Unavailable(f"a KV transfer took more than {self.options.seconds:g} s") from None


def _message(piece: Outgoing, transport: "node.Transport") -> node.Piece:
    message = node.Piece(place=piece.buffer.place, layer=piece.layer, memory_slots=piece.memory_slots)
    slab = piece.buffer.slab
    if transport == node.TRANSPORT_SHARED_MEMORY and slab.file:
        message.file.CopyFrom(slab.file)
    elif transport == node.TRANSPORT_GRPC and piece.buffer.size <= _ENCLOSED_BYTES:
        message.data = piece.buffer.bytes.numpy().tobytes()
    elif transport == node.TRANSPORT_CUDA_IPC:
        try:
            message.allocation.CopyFrom(cuda_ipc.allocation_of(slab.bytes))
        except Unreadable as error:
            raise Unsupported(str(error)) from None
    return message
