"""The `grpc` transport: a slab's bytes in a stream of messages, each of which goes straight into its rows."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from functools import partial

from msa_core.errors import Unavailable
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.transport.frames import FRAME_BYTES
from msa_core.transport.interface import Landing
from msa_core.transport.rows import Rows, land
from msa_core.transport.slabs import Buffer

# A ReadResponse on the wire: the tag of `data`, its length as a varint padded to five bytes, and the bytes.
_TAG = 0x0A
_HEADER_BYTES = 6


class Streamed:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    async def read(self, address: str, landings: Sequence[Landing]) -> None:
        request = node.ReadRequest()
        unfilled: deque[Rows] = deque()
        for piece, rows in landings:
            if piece.HasField("data"):
                await land(partial(rows.write, memoryview(piece.data)), [rows])
                continue
            offset = piece.place.offset
            for part in rows.split(FRAME_BYTES):
                request.places.add(slab=piece.place.slab, offset=offset, size=part.size)
                unfilled.append(part)
                offset += part.size
        if unfilled:
            await self._fill(address, request, unfilled)

    async def _fill(self, address: str, request: node.ReadRequest, unfilled: deque[Rows]) -> None:
        async with aclosing(self._peers.transfer(address).read(request)) as messages:
            async for message in messages:
                data = memoryview(message)[_HEADER_BYTES:]
                while data:
                    rows = unfilled.popleft()
                    await land(partial(rows.write, data[: rows.size]), [rows])
                    data = data[rows.size :]
        if unfilled:
            raise Unavailable(f"the KV transfer from {address} broke off")


def messages_of(buffers: Sequence[Buffer]) -> Iterator[bytes]:
    """The sender's side. Small buffers share a message."""
    parts: list[memoryview] = []
    size = 0
    for buffer in buffers:
        if parts and size + buffer.size > FRAME_BYTES:
            yield _message(parts, size)
            parts = []
            size = 0
        parts.append(buffer.bytes.numpy().data)
        size += buffer.size
    yield _message(parts, size)


def _message(parts: list[memoryview], size: int) -> bytes:
    length = [size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)]
    return b"".join([bytes([_TAG, *length, size >> 28]), *parts])
