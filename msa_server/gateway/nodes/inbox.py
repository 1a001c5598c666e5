"""What a decode node has sent for one request, until the request reads it."""

import asyncio
from collections import deque

from msa_core.proto import node
from msa_server.gateway.nodes import wire
from msa_server.gateway.nodes.results import Delays, TokenBatch


class Inbox:
    """Filling it never waits, so a slow client stalls no one else on the feed. The request's token limit bounds it."""

    def __init__(self) -> None:
        # In order. An int is the id of a token that has no scores and no finish reason.
        self.items: deque[int | node.Event] = deque()
        # Set once nothing more will be put.
        self.closed = asyncio.Event()
        self.delays = Delays()
        self._failure: Exception | None = None
        self._reader: asyncio.Future[None] | None = None
        self._wanted = 1

    def put_token_id(self, token_id: int) -> None:
        self.items.append(token_id)
        if len(self.items) >= self._wanted:
            self._wake()

    def put(self, event: node.Event) -> None:
        if event.HasField("closed"):
            self.closed.set()
            return
        if event.HasField("delayed"):
            self.delays.paused_seconds += event.delayed.paused_seconds
            self.delays.held_up_seconds += event.delayed.held_up_seconds
            return
        self.items.append(event)
        if self.has(self._wanted):
            self._wake()

    def fail(self, error: Exception) -> None:
        """The reader gets the first failure, after it has read all that came before."""
        self._failure = self._failure or error
        self.closed.set()
        self._wake()

    def has(self, count: int) -> bool:
        """True if there are `count` items, or fewer that no token may ever follow."""
        if not self.items:
            return False
        return len(self.items) >= count or self._failure is not None or _ends_tokens(self.items[-1])

    async def wait(self, count: int = 1) -> None:
        """Returns when `has(count)` is true."""
        self._wanted = count
        while not self.has(count):
            if self._failure:
                raise self._failure
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader

    def take_tokens(self) -> TokenBatch:
        """Empties the inbox, whose items must all be tokens."""
        batch = wire.read_tokens(item if isinstance(item, int) else item.token for item in self.items)
        self.items.clear()
        return batch

    def discard(self) -> None:
        """Drops the failure too, whose traceback would keep an embedded node's tensors in a reference cycle."""
        self.items.clear()
        self._failure = None

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)


def _ends_tokens(item: int | node.Event) -> bool:
    return not isinstance(item, int) and (not item.HasField("token") or bool(item.token.finish_reason))
