"""What a decode node has sent for one request, until the request reads it."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from msa_core.proto import node


@dataclass
class TokenBatch:
    """Consecutive tokens of one request, which arrived before it next read."""

    ids: list[int] = field(default_factory=list)
    # Those that came with scores or a finish reason: with a Report all of them, and otherwise at most the last.
    details: list[node.Token] = field(default_factory=list)

    @classmethod
    def of(cls, tokens: list[node.Token]) -> "TokenBatch":
        return cls([token.id for token in tokens], tokens)

    @property
    def is_last(self) -> bool:
        return bool(self.details and self.details[-1].finish_reason)


class Inbox:
    """Filling it never waits, so a slow client stalls no one else on the feed. The request's token limit bounds it."""

    def __init__(self) -> None:
        # In order. An int is the id of a token that has no scores and no finish reason.
        self.items: deque[int | node.Event] = deque()
        # Set once nothing more will be put.
        self.closed = asyncio.Event()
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

    def take_tokens(self, most: int | None = None) -> TokenBatch:
        """Only while every item is a token."""
        batch = TokenBatch()
        for _ in range(len(self.items) if most is None else min(most, len(self.items))):
            item = self.items.popleft()
            if isinstance(item, int):
                batch.ids.append(item)
            else:
                batch.ids.append(item.token.id)
                batch.details.append(item.token)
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
