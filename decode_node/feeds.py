"""Sends requests' events to their gateways, on one stream per gateway.

Sending only appends to a message, and never waits. The task that serves the feed runs once the caller has given
the event loop back, so all that a step produced for a gateway leaves as one message. While a gateway reads slowly
its messages fill up and queue, which delays no other gateway. Everything here runs on the event loop.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator

from msa_core.errors import AlreadyExists, Unavailable
from msa_core.proto import node
from msa_core.rpc.services import Stream
from msa_core.transport.frames import FRAME_BYTES

# Upper bounds on the wire: a request's number with a token id, and what surrounds an event's content.
_PLAIN_TOKEN_BYTES = 16
_EVENT_OVERHEAD_BYTES = 24


class _Outbox:
    """The messages that one gateway has yet to be sent. The requests' token limits bound it."""

    def __init__(self, message_bytes: int) -> None:
        self._message_bytes = message_bytes
        self._messages: deque[node.FeedResponse] = deque()
        self._last_bytes = 0
        self._filled = asyncio.Event()

    def message_for(self, size: int) -> node.FeedResponse:
        """The message to append `size` bytes to. Something too large for any message gets one to itself."""
        if not self._messages or self._last_bytes + size > self._message_bytes:
            self._messages.append(node.FeedResponse())
            self._last_bytes = 0
            self._filled.set()
        self._last_bytes += size
        return self._messages[-1]

    async def take(self) -> node.FeedResponse:
        while not self._messages:
            self._filled.clear()
            await self._filled.wait()
        return self._messages.popleft()


class Sender:
    """One request's way to its gateway, where tokens and events arrive in the order sent."""

    def __init__(self, outbox: _Outbox, number: int) -> None:
        self._outbox = outbox
        self._number = number

    def send_token_id(self, token_id: int) -> None:
        """For a token that has no scores and no finish reason."""
        message = self._outbox.message_for(_PLAIN_TOKEN_BYTES)
        message.numbers.append(self._number)
        message.token_ids.append(token_id)

    def send(self, event: node.Event) -> None:
        message = self._outbox.message_for(event.ByteSize() + _EVENT_OVERHEAD_BYTES)
        message.events.add(number=self._number, after=len(message.token_ids), event=event)


class Feeds:
    def __init__(self, message_bytes: int = FRAME_BYTES) -> None:
        self._message_bytes = message_bytes
        self._outboxes: dict[str, _Outbox] = {}

    async def serve(self, request: node.FeedRequest) -> Stream[node.FeedResponse]:
        """The Feed call. It runs until the gateway cancels it."""
        if request.name in self._outboxes:
            raise AlreadyExists("a feed of that name is open")
        outbox = self._outboxes[request.name] = _Outbox(self._message_bytes)
        try:
            yield node.FeedResponse()
            while True:
                yield await outbox.take()
        finally:
            del self._outboxes[request.name]

    @contextlib.contextmanager
    def open(self, start: node.Start) -> Iterator[Sender]:
        """A Generate call's sender. The call yields its one GenerateResponse inside the block."""
        outbox = self._outboxes.get(start.feed)
        if outbox is None:
            raise Unavailable("the request's feed isn't open on the decode node")
        sender = Sender(outbox, start.number)
        try:
            yield sender
        finally:
            sender.send(node.Event(closed=node.Closed()))
