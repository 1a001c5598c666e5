"""The feeds that carry tokens from decode nodes to gateways, with a scripted node in place of an engine."""

import asyncio
import contextlib

import pytest

from decode_node.feeds import Feeds
from msa_core.errors import InvalidArgument, Unavailable
from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.rpc.server import Server
from msa_server.gateway.nodes import feeds as gateway_feeds
from msa_server.gateway.nodes.decode_stream import DecodeStream
from msa_server.gateway.nodes.member import Member
from msa_server.gateway.nodes.results import TokenBatch
from tests.support.cluster import eventually, one_by_one

LAST = node.Event(token=node.Token(id=9, finish_reason=api.FINISH_REASON_LENGTH))


class ScriptedNode:
    """A test sends through `senders`, and ends a call by putting an error or None into `endings`."""

    def __init__(self):
        self.feeds = Feeds()
        self.senders = []
        self.endings = asyncio.Queue()
        self.open_feeds = 0
        self.messages = []
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.feed_breaks = False

    async def feed(self, request):
        self.open_feeds += 1
        try:
            async with contextlib.aclosing(self.feeds.serve(request)) as messages:
                async for message in messages:
                    await self.flowing.wait()
                    if self.feed_breaks:
                        return
                    self.messages.append(message)
                    yield message
        finally:
            self.open_feeds -= 1

    async def generate(self, requests):
        with self.feeds.open((await anext(requests)).start) as sender:
            yield node.GenerateResponse()
            self.senders.append(sender)
            if error := await self.endings.get():
                raise error


class Link:
    """A scripted node, and a gateway's way to it."""

    def __init__(self, scripted, server, peers):
        self.node = scripted
        self.server = server
        self.member = Member(server.address)
        self._feeds = gateway_feeds.Feeds(peers)

    @contextlib.asynccontextmanager
    async def request(self):
        count = len(self.node.senders)
        async with DecodeStream.open(self.member, self._feeds, node.Start()) as stream:
            await eventually(lambda: len(self.node.senders) > count)
            yield self.node.senders[-1], stream


@pytest.fixture(params=["grpc", "embedded"])
async def link(request):
    scripted, server = ScriptedNode(), Server("127.0.0.1", 0)
    async with (
        server.serving({node.DESCRIPTOR.services_by_name["DecodeService"]: scripted}),
        contextlib.aclosing(Peers()) as peers,
    ):
        if request.param == "embedded":
            peers.add(server.address, scripted)
        yield Link(scripted, server, peers)


async def next_ids(stream, count):
    return [(await stream.next()).token.id for _ in range(count)]


async def test_a_steps_tokens_leave_as_one_message_and_each_reaches_its_request(link):
    async with contextlib.AsyncExitStack() as stack:
        requests = [await stack.enter_async_context(link.request()) for _ in range(8)]
        link.node.messages.clear()
        for index, (sender, _) in enumerate(requests):
            sender.send_token_id(100 + index)
        assert [await next_ids(stream, 1) for _, stream in requests] == [[100 + index] for index in range(8)]
        assert len(link.node.messages) == link.node.open_feeds == 1


async def test_tokens_and_events_keep_their_order_within_a_message(link):
    prefilled, rewound = node.Event(prefilled=node.Prefilled(room=5)), node.Event(rewound=node.Rewound())
    script = [prefilled, 1, 2, rewound, 3, LAST, rewound, 4]
    async with link.request() as (sender, stream), link.request() as (other, _):
        for item in script:
            other.send_token_id(77)
            (sender.send_token_id if isinstance(item, int) else sender.send)(item)
        expected = [node.Event(token=node.Token(id=item)) if isinstance(item, int) else item for item in script]
        assert [await stream.next() for _ in script] == expected


async def test_a_calls_failure_does_not_overtake_the_tokens_before_it(link):
    async with link.request() as (sender, stream):
        link.node.flowing.clear()
        sender.send_token_id(1)
        link.node.endings.put_nowait(InvalidArgument("no token fits"))
        reading = asyncio.create_task(next_ids(stream, 1))
        await asyncio.wait([reading], timeout=0.2)
        link.node.flowing.set()
        assert await reading == [1]
        with pytest.raises(InvalidArgument, match="no token fits"):
            await stream.next()


async def test_a_call_that_ends_before_the_last_token_is_a_failure(link):
    async with link.request() as (_, stream):
        link.node.endings.put_nowait(None)
        with pytest.raises(Unavailable, match="before the last token"):
            await stream.next()


async def test_a_feed_that_ends_fails_all_its_requests_and_the_next_request_opens_another(link):
    async with link.request() as (sender, first), link.request() as (_, second):
        link.node.feed_breaks = True
        sender.send_token_id(1)
        for stream in (first, second):
            with pytest.raises(Unavailable, match="ended its feed"):
                await stream.next()
        link.node.feed_breaks = False
        async with link.request() as (sender, third):
            sender.send_token_id(2)
            assert await next_ids(third, 1) == [2]


async def test_a_node_that_is_found_stuck_fails_requests_that_wait_on_its_feed(link):
    async with link.request() as (_, stream):
        link.member.waits.give_up("it is stuck")
        with pytest.raises(Unavailable, match="it is stuck"):
            await stream.next()


async def test_a_draining_node_feeds_its_last_request_and_then_has_no_call_left(link):
    async with link.request() as (sender, stream):
        draining = asyncio.create_task(link.server.drain(3600))
        await asyncio.wait([draining], timeout=0.1)
        sender.send(LAST)
        assert await stream.next() == LAST
    await eventually(lambda: draining.done() and not link.node.open_feeds)


async def test_a_reader_may_wait_for_several_tokens_but_not_past_the_last(link):
    async with link.request() as (sender, stream):
        waiting = asyncio.create_task(stream.wait(3))
        for token_id in (1, 2, 3):
            assert not (await asyncio.wait([waiting], timeout=0.05))[0]
            sender.send_token_id(token_id)
        await waiting
        assert stream.take_tokens() == TokenBatch([1, 2, 3])
        sender.send(LAST)
        await stream.wait(3)
        assert stream.take_tokens() == TokenBatch([LAST.token.id], is_last=True)


async def test_a_slow_gateway_gets_what_gathered_in_bounded_messages_and_stalls_no_other():
    feeds, scored = Feeds(message_bytes=4096), node.Event(token=node.Token(scores=api.ScoredToken(logits=[1.0] * 400)))
    slow, quick = (feeds.serve(node.FeedRequest(name=name)) for name in ("slow", "quick"))
    async with contextlib.aclosing(slow), contextlib.aclosing(quick):
        assert await anext(slow) == await anext(quick) == node.FeedResponse()
        with feeds.open(node.Start(feed="slow")) as to_slow, feeds.open(node.Start(feed="quick")) as to_quick:
            for step in range(10):
                to_slow.send_token_id(step)
                to_slow.send(scored)
                to_quick.send_token_id(step)
                assert (await anext(quick)).token_ids == [step]
            messages = [await anext(slow) for _ in range(5)]
    assert all(message.ByteSize() <= 4096 for message in messages)
    singles = [single for message in messages for single in one_by_one(message)]
    assert [single.token_ids for single in singles[::2]] == [[step] for step in range(10)]
    assert [single.events[0].event for single in singles[1::2]] == [scored] * 10


def test_a_request_whose_feed_is_not_open_is_refused():
    with pytest.raises(Unavailable, match="feed isn't open"), Feeds().open(node.Start(feed="gone")):
        pass
