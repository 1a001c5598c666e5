"""The gateway's end of one request on a decode node.

Commands go out on the request's own Generate call, which also tells of its failure. Events come in on the feed.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from msa_core.errors import Unavailable
from msa_core.proto import node
from msa_core.runtime.tasks import running
from msa_server.gateway import monitoring
from msa_server.gateway.nodes.affinity import slots_of, tokens_of
from msa_server.gateway.nodes.attempts import Attempts
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.feeds import Feed, Feeds
from msa_server.gateway.nodes.inbox import Inbox
from msa_server.gateway.nodes.member import Member
from msa_server.gateway.nodes.results import TokenBatch
from msa_server.gateway.nodes.throttle import Throttle


class DecodeStreams:
    def __init__(self, cluster: Cluster, feeds: Feeds, throttle: Throttle, split_tokens: int) -> None:
        self._throttle = throttle
        self._cluster = cluster
        self._feeds = feeds
        self._split_tokens = split_tokens

    async def open(
        self, start: node.Start, colocate: bool, attempts: Attempts, stack: contextlib.AsyncExitStack
    ) -> "DecodeStream":
        """Picks a decode and a prefill node, and waits until the prompt is prefilled. The call ends with `stack`."""
        async with self._throttle.prompting():
            decode, prefill = await self._place(start.prompt, colocate, attempts)
            stack.enter_context(self._cluster.calling(decode, slots_of(start.prompt) + len(start.token_ids)))
            sent = node.Start(prefill_address="" if prefill.address == decode.address else prefill.address)
            sent.MergeFrom(start)

            with self._cluster.calling(prefill, tokens_of(start.prompt)):
                async with prefill.waits.waiting():
                    stream = await stack.enter_async_context(DecodeStream.open(decode, self._feeds, sent))
                    stream.prefilled = (await stream.next()).prefilled
        attempts.pin(decode, prefill)
        monitoring.note_node("prefill", prefill.address)
        return stream

    async def _place(self, prompt: node.Prompt, colocate: bool, attempts: Attempts) -> tuple[Member, Member]:
        """A handoff pays only for a prompt that is long enough to hold up others' answers."""
        stays = colocate or tokens_of(prompt) < self._split_tokens

        def keeps_it(member: Member) -> bool:
            return stays and member.both_roles and (colocate or member.has_room_for(slots_of(prompt)))

        decode = await attempts.choose("decode", prompt, keeps_it)
        own = self._cluster.twin_of(decode)
        if own and stays:
            return decode, own
        prefill = await attempts.choose("prefill", prompt, lambda member: not member.both_roles)
        return decode, own if own and prefill.both_roles else prefill


class DecodeStream:
    def __init__(self, member: Member, inbox: Inbox) -> None:
        self.member = member
        self.prefilled = node.Prefilled()
        self.delays = inbox.delays
        self._inbox = inbox
        self._commands: asyncio.Queue[node.GenerateRequest | None] = asyncio.Queue()
        self._ended = asyncio.Event()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, member: Member, feeds: Feeds, start: node.Start) -> AsyncIterator["DecodeStream"]:
        """Leaving the block cancels the call, if it is still going."""
        inbox = Inbox()
        stream = cls(member, inbox)
        feed = feeds.of(member.address)
        try:
            async with feed.receiving(inbox) as number:
                start.feed = feed.name
                start.number = number
                stream._commands.put_nowait(node.GenerateRequest(start=start))
                async with running(stream._watch(feed)):
                    yield stream
        finally:
            inbox.discard()

    async def next(self) -> node.Event:
        await self._inbox.wait()
        item = self._inbox.items.popleft()
        return node.Event(token=node.Token(id=item)) if isinstance(item, int) else item

    async def wait(self, tokens: int) -> None:
        """Returns once so many tokens have arrived, or the last one has."""
        await self._inbox.wait(tokens)

    def take_tokens(self) -> TokenBatch:
        return self._inbox.take_tokens()

    def fail(self, error: Exception) -> None:
        self._inbox.fail(error)

    async def rewind(self, command: node.Rewind) -> node.Rewound:
        self._commands.put_nowait(node.GenerateRequest(rewind=command))
        while not (event := await self.next()).HasField("rewound"):
            pass
        return event.rewound

    async def drain(self) -> None:
        """After a finished generation, waits for the call's end, by when its blocks are free."""
        self._commands.put_nowait(None)
        await self._ended.wait()

    async def _watch(self, feed: Feed) -> None:
        """However the call ends, a reader that wants more gets an error."""
        try:
            async with self.member.waits.waiting():
                await self._call(feed)
        except Exception as error:
            self._inbox.fail(error)
        else:
            self._inbox.fail(Unavailable("the decode node ended the stream before the last token"))
        self._ended.set()

    async def _call(self, feed: Feed) -> None:
        accepted = False
        try:
            async with contextlib.aclosing(feed.decode.generate(self._send(feed))) as responses:
                async for _ in responses:
                    accepted = True
        except Exception as error:
            # A failure mustn't overtake the tokens before it, which may complete the answer.
            # After Unavailable the request moves, and those tokens are generated again.
            if accepted and not isinstance(error, Unavailable):
                await self._inbox.closed.wait()
            raise

    async def _send(self, feed: Feed) -> AsyncIterator[node.GenerateRequest]:
        await feed.opened.wait()
        while (command := await self._commands.get()) is not None:
            yield command
