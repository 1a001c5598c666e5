"""A response's tensors, by the link's transport if they are large enough to pay for its extra calls."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterable
from typing import Generic, TypeVar

from torch import Tensor

from msa_core.errors import Unavailable
from msa_core.proto import node
from msa_core.rpc.services import Stream
from msa_core.transport.frames import RawTensor, describe_tensor, open_parcel, parcel, read_description
from msa_core.transport.receiver import Receiver
from msa_core.transport.rows import Rows
from msa_core.transport.sender import HOST, Outgoing, Sender
from msa_core.transport.slabs import Buffer, whole_pages
from msa_core.transport.staging import Milestone
from msa_core.transport.tensors import raw_of

Response = TypeVar("Response", node.FetchResponse, node.ExportResponse)

LEAST_OFFERED_BYTES = 1 << 20


class Packed(Generic[Response]):
    """Made on any thread. It has copied the tensors."""

    def __init__(self, sender: Sender, head: Response, tensors: Iterable[Tensor], caller_pulls: bool) -> None:
        raws = list(map(raw_of, tensors))
        self.size = sum(len(raw.data) for raw in raws)
        self._sender = sender
        self._buffer: Buffer | None = None
        self._messages: list[Response] = [head]
        if not caller_pulls or self.size < LEAST_OFFERED_BYTES:
            self._messages = list(parcel(head, raws))
            return
        head.offer.ticket = secrets.token_hex(16)
        head.offer.tensors.extend(map(describe_tensor, raws))
        self._buffer = sender.slabs.allocate(whole_pages(self.size), HOST)
        free = self._buffer.bytes.numpy()
        for raw in raws:
            free[: len(raw.data)] = raw.data
            free = free[len(raw.data) :]

    async def messages(self) -> Stream[Response]:
        """An offer stands until the caller, who has pulled it, ends the call."""
        if self._buffer is None:
            for message in self._messages:
                yield message
            return
        [head] = self._messages
        self._sender.put(head.offer.ticket, Outgoing(self._buffer, Milestone(HOST)))
        try:
            yield head
            await asyncio.sleep(self._sender.options.seconds)
        finally:
            self._sender.withdraw(head.offer.ticket)


async def receive(
    receiver: Receiver, address: str, messages: AsyncIterator[Response]
) -> tuple[Response, list[RawTensor]]:
    """The first message, and the tensors that came with it or that it offers."""
    head = await anext(messages, None)
    if head is None:
        raise Unavailable(f"{address} ended a call without a response")
    if not head.HasField("offer"):
        return await open_parcel(_after(head, messages))

    described = [read_description(frame) for frame in head.offer.tensors]
    sizes = [size for _, _, size in described]
    buffer = receiver.buffer(sum(sizes))
    try:
        async with asyncio.timeout(receiver.options.seconds):
            await receiver.pull(address, head.offer.ticket, 1, lambda _: Rows.of(buffer))
    except TimeoutError:
        raise Unavailable(f"the transfer from {address} took more than {receiver.options.seconds:g} s") from None

    def copy_out() -> list[RawTensor]:
        """Each gets memory of its own, since caches keep single tensors for long."""
        parts = zip(described, buffer.bytes.split(sizes), strict=True)
        return [RawTensor(dtype, shape, part.numpy().copy().data) for (dtype, shape, _), part in parts]

    return head, await asyncio.to_thread(copy_out)


async def _after(head: Response, rest: AsyncIterator[Response]) -> AsyncIterator[Response]:
    yield head
    async for message in rest:
        yield message
