"""The gateway's end of the feeds: one stream from each decode node, with the events of all its requests there.

A feed opens with the first request on a node and closes with the last. So an idle one never holds up a node's
drain or a gateway's shutdown, and a broken one needs no repair.
"""

import asyncio
import contextlib
import contextvars
import itertools
import secrets
from collections.abc import AsyncIterator, Sequence

from msa_core.errors import Unavailable, describe
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import DecodeService
from msa_core.runtime.tasks import cancel
from msa_server.gateway.nodes.inbox import Inbox


class Feed:
    def __init__(self, decode: DecodeService) -> None:
        self.decode = decode
        self.name = secrets.token_hex(16)
        # Set once the node knows the name.
        self.opened = asyncio.Event()
        self._inboxes: dict[int, Inbox] = {}
        self._numbers = itertools.count()
        # An empty context keeps the feed out of the trace of the request that happened to open it.
        self._reading = asyncio.create_task(self._read(), context=contextvars.Context())

    @property
    def is_usable(self) -> bool:
        """False once it has broken, or its last request has left."""
        return bool(self._inboxes) and not self._reading.done()

    @contextlib.asynccontextmanager
    async def receiving(self, inbox: Inbox) -> AsyncIterator[int]:
        """Yields the number under which the node is to send what belongs in `inbox`."""
        number = next(self._numbers)
        self._inboxes[number] = inbox
        try:
            yield number
        finally:
            del self._inboxes[number]
            if not self._inboxes:
                await cancel(self._reading)

    async def _read(self) -> None:
        problem = "the decode node ended its feed"
        try:
            async with contextlib.aclosing(self.decode.feed(node.FeedRequest(name=self.name))) as messages:
                async for message in messages:
                    self.opened.set()
                    self._deliver(message)
        except Exception as error:
            problem = describe(error)
        finally:
            for inbox in self._inboxes.values():
                inbox.fail(Unavailable(problem))

    def _deliver(self, message: node.FeedResponse) -> None:
        """Drops whatever is for a request that has left."""
        delivered = 0
        for entry in message.events:
            self._deliver_tokens(message.numbers[delivered : entry.after], message.token_ids[delivered : entry.after])
            delivered = entry.after
            if inbox := self._inboxes.get(entry.number):
                inbox.put(entry.event)
        self._deliver_tokens(message.numbers[delivered:], message.token_ids[delivered:])

    def _deliver_tokens(self, numbers: Sequence[int], token_ids: Sequence[int]) -> None:
        for number, token_id in zip(numbers, token_ids, strict=True):
            if inbox := self._inboxes.get(number):
                inbox.put_token_id(token_id)


class Feeds:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._by_address: dict[str, Feed] = {}

    def of(self, address: str) -> Feed:
        """The caller must enter its `receiving` before it awaits anything else."""
        self._by_address = {known: feed for known, feed in self._by_address.items() if feed.is_usable}
        if address not in self._by_address:
            self._by_address[address] = Feed(self._peers.decode(address))
        return self._by_address[address]
