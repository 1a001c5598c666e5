"""Tokens reach the gateway in batches of any size, and the answers don't depend on that."""

import asyncio
import contextlib
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from msa_core.errors import DeadlineExceeded
from msa_core.proto import api
from msa_core.runtime.watchdog import Watchdog
from msa_server.gateway.nodes.inbox import Inbox
from msa_server.gateway.nodes.pacer import Pacer
from msa_server.gateway.nodes.wire import read_tokens
from msa_server.gateway.text.streaming import Detokenizer
from tests.support import tiny
from tests.support.cluster import eventually, generate, start_cluster

QUESTION = tiny.CASES[0]["question"]
STOPPED = {"max_tokens": 30, "ignore_eos": True, "stop": ["nt g", "wasa"]}
HOT = {"temperature": 4, "seed": 11}
REQUESTS = {
    "markers": api.AskRequest(question=tiny.CASES[13]["question"]),
    "split characters": api.AskRequest(question=tiny.CASES[21]["question"]),
    "a stop string in an answer": api.AskRequest(question=QUESTION, stopping={"stop": ["la"]}),
    "a fork at the answer": api.AskRequest(question=QUESTION, decoding={"logprobs": 0}),
    "plain": api.GenerateRequest(text="Once", sampling=HOT, stopping={"max_tokens": 60, "ignore_eos": True}),
    "a stop string": api.GenerateRequest(text=tiny.CORPUS[3], sampling=HOT, stopping=STOPPED),
    "scores": api.GenerateRequest(text=tiny.CORPUS[3], sampling=HOT, stopping=STOPPED, decoding={"logprobs": 0}),
    "thinking": api.GenerateRequest(text="Once", sampling=HOT, stopping=STOPPED, decoding={"thinking_budget": 9}),
}


@pytest.fixture(scope="module")
async def holding(tmp_path_factory):
    """After a first token, its gateway reads nothing until the node has sent the last."""
    data, gateway = tmp_path_factory.mktemp("holding"), {"stream_tokens": 1024}
    async with start_cluster(data, grpc=False, corpus=tiny.CORPUS, gateway=gateway) as cluster:
        yield cluster


def metrics(cluster):
    names = ("msa_generation_tokens_total", "msa_inter_token_latency_seconds_count")
    return [cluster.gateway.monitor.registry.get_sample_value(name) for name in names]


async def outcome(cluster, request):
    """How many events it took, and all that a caller or an operator can tell of the result."""
    is_ask, before = isinstance(request, api.AskRequest), metrics(cluster)
    *events, last = [event async for event in (cluster.api.ask if is_ask else cluster.api.generate)(request)]
    pieces, result = (events, last.answer) if is_ask else ([event.delta for event in events], last.completion)
    return len(events), {
        "text": ("".join(piece.text for piece in pieces), result.text),
        "reasoning": ("".join(piece.reasoning for piece in pieces), result.reasoning),
        "scored": [token.id for piece in pieces for token in piece.tokens],
        "tokens": (result.transcript, list(result.citations)) if is_ask else list(result.token_ids),
        "finish": result.finish_reason,
        "usage": (result.usage.completion_tokens, result.usage.reasoning_tokens, result.usage.injected_tokens),
        "metrics": [now - then for now, then in zip(metrics(cluster), before, strict=True)],
    }


def take_one_token(inbox):
    item = inbox.items.popleft()
    return read_tokens([item if isinstance(item, int) else item.token])


@pytest.mark.parametrize("request_", REQUESTS.values(), ids=REQUESTS)
async def test_one_batch_gives_what_single_tokens_do(holding, request_, monkeypatch):
    few_events, together = await outcome(holding, request_)
    monkeypatch.setattr(Inbox, "take_tokens", take_one_token)
    many_events, singly = await outcome(holding, request_)
    assert together == singly
    assert few_events <= many_events
    assert together["finish"] == api.FINISH_REASON_STOP or not request_.stopping.stop
    assert together["metrics"] == [together["usage"][0], together["usage"][0] - 1]


@pytest.mark.parametrize("call", ["generate", "native ask", "adapted ask"])
async def test_a_slow_client_gets_what_has_gathered_as_one_event(call, tmp_path):
    checkpoint = tiny.ordinary(tmp_path / "model") if call == "adapted ask" else None
    stopping = {"max_tokens": 90, "ignore_eos": True}
    async with start_cluster(tmp_path, checkpoint, grpc=False, corpus=tiny.CORPUS) as cluster:
        if call == "generate":
            events = cluster.api.generate(api.GenerateRequest(text="Once", stopping=stopping))
        else:
            events = cluster.api.ask(api.AskRequest(question=QUESTION, stopping=stopping))
        while not (first := await anext(events)).HasField("usage"):
            pass
        await stands_still(cluster)
        rest = [event.usage.completion_tokens async for event in events if event.HasField("usage")]
    assert first.usage.completion_tokens < 80 and rest == [90]


async def stands_still(cluster):
    """Until the decode node has taken no step for a while."""
    steps = [-1]

    async def is_still():
        await asyncio.sleep(0.5)
        steps.append((await cluster.api.get_cache_stats(api.GetCacheStatsRequest())).decode.steps)
        return steps[-1] == steps[-2]

    await eventually(is_still)


async def test_a_feed_that_stalls_fails_its_requests_and_frees_their_blocks(tmp_path, monkeypatch):
    async def stalling(request):
        async with contextlib.aclosing(feed(request)) as messages:
            yield await anext(messages)
            yield await anext(messages)
            await asyncio.Event().wait()

    async with start_cluster(tmp_path, grpc=False, gateway={"stage_seconds": 2}) as cluster:
        feed = cluster.decode[0].feed
        monkeypatch.setattr(cluster.decode[0], "feed", stalling)
        with pytest.raises(DeadlineExceeded, match="the next token took more than 2 s"):
            await generate(cluster.api, text="Once", stopping={"max_tokens": 200, "ignore_eos": True})
        await eventually(lambda: not cluster.blocks_in_use)


@given(batches=st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=4), max_size=6))
def test_batches_spell_as_single_tokens_do_with_byte_fallback(batches):
    def decode(ids):
        return decoders.ByteFallback().decode([pieces[id] for id in ids])

    pieces = ["a", " b", "<0xC3>", "<0xA9>", "<0xE9>", "<0x9B>"]
    singly, together = Detokenizer(decode), Detokenizer(decode)
    for batch in [[2, 3, 2], [3], *batches]:
        assert together.feed_all(batch) == "".join(map(singly.feed, batch))


@contextlib.contextmanager
def noting_rests():
    """Yields the (seconds, callback) of each timer that a pacer asks for. None of those is set."""
    loop, rests = asyncio.get_running_loop(), []

    def call_later(seconds, callback, *arguments, real=loop.call_later, **options):
        if isinstance(getattr(callback, "__self__", None), Pacer):
            return rests.append((seconds, callback))
        return real(seconds, callback, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "call_later", call_later)
        yield rests


async def let_the_loop_run():
    for _ in range(50):
        await asyncio.sleep(0)


async def take_turns(pacer, taken):
    for turn in range(2):
        await pacer.turn()
        time.sleep(0.002)
        taken.append(turn)


async def test_a_lone_stream_never_rests():
    with noting_rests() as rests:
        alone = asyncio.create_task(take_turns(Pacer(), []))
        await let_the_loop_run()
    assert alone.done() and not rests


async def test_several_streams_rest_together_for_as_long_as_their_turn_took():
    pacer, taken = Pacer(), []
    with noting_rests() as rests:
        streams = asyncio.gather(take_turns(pacer, taken), take_turns(pacer, taken))
        await let_the_loop_run()
    [(seconds, end_rest)] = rests
    assert taken == [0, 0] and seconds >= 0.004
    end_rest()
    await streams
    assert taken == [0, 0, 1, 1]


async def test_more_streams_rest_longer_but_never_so_long_that_a_reader_notices():
    rested = []
    for streams in (2, 4, 100):
        pacer = Pacer()
        with noting_rests() as rests:
            await asyncio.gather(*(pacer.turn() for _ in range(streams)))
            await let_the_loop_run()
        rested += [seconds for seconds, _ in rests]
    assert 0.004 <= rested[0] <= 0.05 and 0.012 <= rested[1] <= 0.05 and 0.025 <= rested[2] <= 0.05


async def test_a_watchdog_limits_each_wait_and_not_their_sum():
    loop, expiries = asyncio.get_running_loop(), []
    with contextlib.closing(Watchdog(0.1, lambda: expiries.append(loop.time()))) as watchdog:
        with watchdog:
            pass
        await asyncio.sleep(0.05)
        began = loop.time()
        with watchdog:
            await eventually(lambda: expiries)
        with watchdog:
            pass
        await asyncio.sleep(0.15)
    assert len(expiries) == 1 and expiries[0] > began + 0.099
