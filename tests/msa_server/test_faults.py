"""Nodes that fail, hang or are full, and a catalog that goes away."""

import asyncio
import contextlib
import random
import socket
import threading

import pytest
import torch

from msa_core.errors import DeadlineExceeded, Exhausted, Unavailable
from msa_core.proto import api, node
from msa_core.rpc.server import Server
from msa_core.runtime.tasks import cancel
from msa_core.sampling.params import Stopping
from msa_server.client.connection import connect
from msa_server.gateway.nodes import cluster as cluster_module
from msa_server.gateway.nodes.discovery import Discovery
from tests.support import tiny
from tests.support.cluster import (
    ask,
    break_streams,
    delete,
    eventually,
    generate,
    hold,
    put,
    search,
    serving,
    stall_prompts,
    start_cluster,
    stats,
)
from tests.support.postgres import find_programs, running_postgres
from tests.support.reference import ROUNDS, assert_every_steps_logits
from tests.support.steps import memory_prompt, stepping

CASE = tiny.CASES[12]
ENDLESS = api.GenerateRequest(text="Once", stopping=api.Stopping(max_tokens=30_000, ignore_eos=True))


async def down(_):
    raise Unavailable("down")


@pytest.fixture(scope="module")
async def doubled(tmp_path_factory):
    data = tmp_path_factory.mktemp("doubled")
    async with start_cluster(
        data, shards=2, replicas=2, prefill=2, decode=2, grpc=False, corpus=tiny.CORPUS
    ) as cluster:
        yield cluster


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.2, "seed": 3}], ids=["greedy", "seeded"])
async def test_an_answer_goes_on_with_no_gap_or_repeat_wherever_its_node_dies(doubled, sampling):
    async def events():
        request = api.AskRequest(question=tiny.CASES[0]["question"], sampling=sampling, stopping={"max_tokens": 40})
        *streamed, last = [event async for event in doubled.api.ask(request)]
        cited = [event.citation.number for event in streamed if event.HasField("citation")]
        return "".join(event.text for event in streamed), cited, last.answer.transcript, last.answer.usage

    *expected, usage = await events()
    for after in range(bool(sampling), usage.completion_tokens, 2):
        with pytest.MonkeyPatch.context() as patch:
            break_streams(patch, doubled, after)
            *found, moved = await events()
        assert found == expected and (moved.moves, moved.completion_tokens) == (1, usage.completion_tokens)
    await eventually(lambda: doubled.blocks_in_use == 0)


@pytest.mark.parametrize("after", [1, 2, 5, 9, 12, 20])
async def test_every_steps_logits_survive_a_move(doubled, after, monkeypatch):
    called = break_streams(monkeypatch, doubled, after)
    await assert_every_steps_logits(doubled.gateway, *next(entry for entry in ROUNDS if len(entry[2]["segments"]) == 3))
    assert len(set(called)) == 2


async def test_a_rewind_may_reach_back_before_a_move(doubled, monkeypatch):
    async def rewound():
        async with stepping(doubled.gateway, prompt, 20) as generation:
            await generation.take(8)
            await generation.rewind(2, [5, 6], Stopping(5))
            return await generation.take(9)

    prompt = await memory_prompt(doubled.gateway, CASE["rounds"][0])
    expected = await rewound()
    break_streams(monkeypatch, doubled, 6)
    torch.testing.assert_close(await rewound(), expected, **tiny.TOLERANCE)


async def test_a_request_that_kills_its_nodes_is_tried_only_so_often_and_the_client_adds_none(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, decode=5, grpc=False) as cluster:
        called = break_streams(monkeypatch, cluster, 0, times=99)
        async with serving(cluster.gateway) as address, connect(address) as client:
            with pytest.raises(Unavailable, match="it died; that was attempt 3"):
                await generate(client, text="Once", stopping={"ignore_eos": True})
        assert len(called) == len(set(called)) == 3
        await eventually(lambda: cluster.blocks_in_use == 0)


async def test_a_slow_replica_is_hedged(doubled, monkeypatch):
    for name in ("score", "fetch"):
        monkeypatch.setattr(doubled.memory[0], name, {"score": lambda _: asyncio.Event().wait(), "fetch": silent}[name])
    answers = await asyncio.wait_for(asyncio.gather(*(ask(doubled.api, c["question"]) for c in tiny.CASES)), 25)
    assert [answer.transcript for answer in answers] == [case["transcript"] for case in tiny.CASES]
    assert (await stats(doubled.api)).prefill.hedged_reads


async def silent(_):
    yield await asyncio.Event().wait()


async def test_a_lost_shard_is_named_or_with_leave_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "_PROBE_INTERVAL_SECONDS", 3600)
    async with start_cluster(tmp_path, shards=2, grpc=False, corpus=tiny.CORPUS) as cluster:
        left = set(next(iter(cluster.memory[0].replicas.values())).shard.stays_of(range(40)))
        for name in ("info", "score", "position"):
            monkeypatch.setattr(cluster.memory[1], name, down)
        partial = {"allow_partial": True}
        # The gateway hears of the loss only when this request fails on it.
        answer = await ask(cluster.api, CASE["question"], routing=partial, stopping={"max_tokens": 30})
        assert answer.missing_shards == [1] and "shard 1 is unavailable" in answer.notices[0]
        assert {hit.number for routed in answer.rounds for s in routed.selections for hit in s.hits} <= left
        found = await cluster.api.search(api.SearchRequest(question="q", limit=99, routing=partial))
        assert {hit.number for hit in found.hits} == left and found.missing_shards == [1] and found.notices
        given = partial | {"selections": {"numbers": range(6)}}
        assert (
            await generate(cluster.api, text="q", memory={"routing": given}, stopping={"max_tokens": 1})
        ).missing_shards
        for call in (ask, search):
            with pytest.raises(Unavailable, match="shard 1"):
                await call(cluster.api, "q")


async def test_a_node_whose_engine_hangs_is_unhealthy_though_it_answers_and_its_requests_move(tmp_path):
    async with (
        start_cluster(tmp_path / "a", grpc=True, stall_seconds=0.5) as first,
        start_cluster(tmp_path / "b", grpc=True) as second,
    ):
        request = api.GenerateRequest(text="Once", stopping={"max_tokens": 200, "ignore_eos": True})
        events, release = first.api.generate(request), threading.Event()
        await anext(events)
        first.gateway.cluster.meet([m.address for m in second.gateway.cluster.members if m.status.role != "memory"])
        hanging = asyncio.create_task(first.decode[0].engine.worker.run(release.wait, 60))
        try:
            completion = [event async for event in events][-1].completion
            problems = [node.problem for node in (await first.api.status(api.StatusRequest())).nodes]
        finally:
            release.set()
            await hanging
        assert completion.usage.moves and "a step has been running for more than 0.5 s" in problems
        assert completion.token_ids == (await generate(second.api, text="Once", stopping=request.stopping)).token_ids


@pytest.mark.parametrize("call", ["position", "append"])
async def test_a_replica_that_hangs_holds_up_no_write(call, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "_PROBE_INTERVAL_SECONDS", 0.05)

    async def stuck(_):
        return node.InfoResponse(status=api.NodeStatus(role="memory", shard=0, problem="it hangs"), epoch=1)

    async with start_cluster(tmp_path, replicas=2, grpc=False) as cluster:
        began, _ = hold(monkeypatch, cluster.memory[0], call)
        writing = asyncio.create_task(put(cluster.api, ["text"]))
        await began.wait()
        monkeypatch.setattr(cluster.memory[0], "info", stuck)
        await asyncio.wait_for(writing, 10)
        assert len(await search(cluster.api, "q")) == 1


async def test_a_node_whose_loop_has_ended_is_unhealthy(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, grpc=False) as cluster:
        monkeypatch.setattr(cluster.decode[0].engine.core.scheduler, "schedule", lambda _: 1 / 0)
        with pytest.raises(Unavailable, match="loop has failed with ZeroDivisionError"):
            await generate(cluster.api, text="Once")


async def test_a_stage_that_takes_too_long_says_which(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, grpc=False, gateway={"stage_seconds": 0.2}) as cluster:
        stall_prompts(monkeypatch)
        for call, stage in ((ask, "first token"), (search, "routing")):
            with pytest.raises(DeadlineExceeded, match=f"{stage} took more than 0.2 s"):
                await call(cluster.api, "q")
        await eventually(lambda: cluster.blocks_in_use == 0)


async def test_a_names_nodes_are_followed_as_they_come_and_go(loaded, monkeypatch):
    def lookup(name, port, *_, **__):
        if not (hosts := answers[name]):
            raise socket.gaierror
        return [(socket.AF_INET6 if ":" in host else socket.AF_INET, 0, 0, "", (host, port)) for host in hosts]

    answers, discovery = {"pods": []}, Discovery(["127.0.0.1:1", "dns://pods:7"])
    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    for hosts, found in (
        ([], []),
        (["127.0.0.3", "127.0.0.2", "::1"], ["127.0.0.2:7", "127.0.0.3:7"]),
        ([], ["127.0.0.2:7", "127.0.0.3:7"]),
        (["::1"], ["[::1]:7"]),
    ):
        answers["pods"] = hosts
        assert await discovery.addresses() == ["127.0.0.1:1", *found]
    monkeypatch.undo()

    real = loaded.gateway.cluster
    targets = [member.address.replace("127.0.0.1", "dns://localhost") for member in real.members]
    named = cluster_module.Cluster(real._peers, targets, real.fingerprint, real._read_shards)
    await named.probe()
    assert named.gap() is None


async def test_overload_is_refused_with_a_hint_and_the_client_waits_it_out(tmp_path):
    short = {"text": "Once", "stopping": {"max_tokens": 2, "ignore_eos": True}}
    async with start_cluster(tmp_path, gateway={"max_requests": 2}) as cluster, connect(cluster.address) as patient:
        async with contextlib.AsyncExitStack() as streams:
            for _ in range(2):
                await anext(await streams.enter_async_context(contextlib.aclosing(cluster.api.generate(ENDLESS))))
            for call in (generate(cluster.api, **short), ask(cluster.api, "q"), search(cluster.api, "q")):
                with pytest.raises(Exhausted, match=r"2 requests under way.*try again in") as caught:
                    await call
                assert caught.value.retry_seconds >= 0.1
            waiting = asyncio.create_task(generate(patient, **short))
            await asyncio.sleep(0.1)
        assert len((await waiting).token_ids) == 2
        batch = api.BatchAskRequest(requests=[{"question": "q", "stopping": {"max_tokens": 2}}] * 6)
        assert [response.HasField("answer") async for response in cluster.api.batch_ask(batch)] == [True] * 6


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_nodes_queue_is_bounded(role, tmp_path, monkeypatch):
    pool = 48 if role == "decode" else 4096
    async with start_cluster(tmp_path, grpc=False, max_waiting=2, kv_tokens=pool, step_tokens=40) as cluster:
        stall_prompts(monkeypatch)
        calls = []
        for _ in range(3):
            calls.append(asyncio.create_task(generate(cluster.api, token_ids={"ids": [5] * 40})))
            await asyncio.sleep(0.05)
        with pytest.raises(Exhausted, match=f"a {role} node has 2"):
            await generate(cluster.api, token_ids={"ids": [5] * 40})
        assert not any(call.done() for call in calls)
        await cancel(*calls)


async def test_the_client_repeats_only_what_is_safe(tmp_path, monkeypatch):
    def failing_once(name):
        real, failed = getattr(cluster.gateway.catalog, name), []

        async def call(*arguments):
            result = await real(*arguments)
            query = next(filter(callable, arguments))
            if not failed and query.__name__ in ("by_ids", "visible_passages"):
                failed.append(query)
                raise Unavailable("the answer was lost")
            return result

        monkeypatch.setattr(cluster.gateway.catalog, name, call)

    async with start_cluster(tmp_path, corpus=tiny.CORPUS) as cluster, connect(cluster.address) as client:
        failing_once("read")
        assert await search(client, "q")
        failing_once("read")  # After the first round's event has been delivered.
        with pytest.raises(Unavailable, match="was lost"):
            await ask(client, CASE["question"])
        failing_once("write")
        with pytest.raises(Unavailable, match="was lost"):
            await delete(client, "0")


@pytest.mark.long
async def test_while_postgresql_is_down_or_frozen_calls_that_need_it_fail_and_then_all_recovers(postgres, tmp_path):
    async def assert_calls_fail():
        calls = [put(cluster.api, ["a"]), delete(cluster.api, "0"), *(ask(cluster.api, "q") for _ in range(40))]
        for error in await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 15):
            assert isinstance(error, Unavailable) and "can't use the catalog" in str(error)
        assert (await generate(cluster.api, text="Once", stopping={"max_tokens": 1, "ignore_eos": True})).token_ids

    async def assert_recovered(id):
        assert await search(cluster.api, "q")
        assert (await put(cluster.api, {id: "text"})).added
        await eventually(lambda: cluster.gateway.ready)

    with running_postgres(find_programs()) as own:
        async with start_cluster(tmp_path, catalog=own.new_database(), corpus=tiny.CORPUS) as cluster:
            own.stop()
            await asyncio.gather(assert_calls_fail(), asyncio.sleep(1.5))  # For the background loops to meet it.
            own.start()
            assert (await ask(cluster.api, CASE["question"])).transcript == CASE["transcript"]
            await assert_recovered("after a stop")
            with own.frozen():
                await assert_calls_fail()
            await assert_recovered("after a freeze")


@pytest.mark.long
async def test_a_known_prompt_among_a_thousand_mixed_requests_always_gets_the_same_answer(tmp_path):
    chance, slots = random.Random(0), asyncio.Semaphore(64)

    async def one(index):
        async with slots:
            if index % 50 == 0:
                return (await ask(cluster.api, CASE["question"])).transcript
            if index % 10 == 1:
                return not await search(cluster.api, str(index), limit=1) or None
            ids, stopping = chance.choices(range(5, 9), k=chance.randint(1, 24)), {"max_tokens": chance.randint(1, 3)}
            await generate(cluster.api, token_ids={"ids": ids}, stopping=stopping, sampling={"temperature": index % 2})
            return None

    async with start_cluster(tmp_path, grpc=False, corpus=tiny.CORPUS, kv_tokens=1024, block_size=4) as cluster:
        assert set(await asyncio.gather(*map(one, range(1000)))) == {None, CASE["transcript"]}


async def test_a_caller_that_stops_reading_stalls_only_itself_and_is_dropped(loaded, monkeypatch):
    async def flood(_):
        try:
            for _ in range(10_000):
                yield api.GenerateResponse(notice="x" * (1 << 20))
        finally:
            ended.set()

    ended, service, server = asyncio.Event(), loaded.gateway.guarded(), Server("127.0.0.1", 0)
    service.generate = flood
    monkeypatch.setattr("msa_core.rpc.handling.STALLED_READER_SECONDS", 1.0)
    async with (
        server.serving(dict.fromkeys(api.DESCRIPTOR.services_by_name.values(), service)),
        connect(server.address) as client,
    ):
        events = client.generate(ENDLESS)
        await anext(events)
        assert (await ask(client, CASE["question"])).transcript == CASE["transcript"]
        await asyncio.wait_for(ended.wait(), 20)
        with pytest.raises(DeadlineExceeded, match="read nothing for 1 s"):
            async for _ in events:
                pass
