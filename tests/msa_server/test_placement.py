"""Which nodes a request goes to."""

import asyncio

import pytest

from msa_core.proto import api, node
from msa_server.gateway.nodes.affinity import Affinity
from msa_server.gateway.nodes.member import Member
from tests.support import tiny
from tests.support.cluster import ask, generate, start_cluster
from tests.support.command import daemon, msa_json
from tests.support.reference import assert_logits_of


def member(role, load, capacity=10_000, requests=1):
    status = api.NodeStatus(role=role, load_tokens=load, kv_tokens_total=capacity, requests_running=requests)
    return Member(f"{load} of {capacity}", status=status)


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (member("prefill", 500, requests=10), member("prefill", 4000)),
        (member("decode", 500, requests=10), member("decode", 4000)),
        (member("decode", 8000, 40_000), member("decode", 4000)),
        (member("decode", 30_000), member("decode", 0, 99)),
        (member("prefill", 30_000), member("prefill", 0, 99)),
    ],
)
def test_queued_tokens_and_free_kv_decide_and_not_the_number_of_requests(better, worse):
    assert all(Affinity().choose([worse, better], node.Prompt(token_ids=[5] * 100)) is better for _ in range(10))


async def moved(cluster, length, token=5, **decoding):
    ids = [token] * length
    completion = await generate(cluster.api, token_ids={"ids": ids}, stopping={"max_tokens": 2}, decoding=decoding)
    return bool(completion.timings.handoff_bytes)


async def test_a_short_prompt_or_one_that_asks_stays_on_a_node_of_both_roles(tmp_path):
    async with start_cluster(tmp_path, mixed=1, gateway={"split_tokens": 50}) as cluster:
        assert not any([await moved(cluster, 49, token) for token in range(5, 10)])
        assert not any([await moved(cluster, 200, token, colocate=True, choices=2) for token in range(10, 15)])
        assert not cluster.prefill[0].engine.core.counters.steps
        assert all(await asyncio.gather(*(moved(cluster, 50, token) for token in range(20, 30))))
        assert all(each.engine.core.counters.handoff_bytes for each in cluster.decode)


@pytest.mark.long
async def test_the_command_starts_such_a_node_and_a_load_test_sees_only_the_handoffs(tmp_path):
    flags = ("--model", tiny.MODEL, "--data", tmp_path, "--prefill=1", "--mixed=1", "--kv-transport=grpc")
    with daemon(tmp_path / "log", "serve", *flags, "--split-tokens=100") as server:
        target = ("--server", await asyncio.to_thread(lambda: server.address))
        [status] = msa_json("status", *target)
        [decode] = [each for each in status["nodes"] if each["role"] == "decode"]
        assert decode["kv_transport"] == "grpc" and [each["pid"] for each in status["nodes"]].count(decode["pid"]) == 2
        load = ("bench", *target, "--no-memory", "--num-prompts=3", "--random-output-len=2")
        [short], [long] = (msa_json(*load, f"--random-input-len={words}") for words in (4, 200))
    assert short["handoff"] is None and long["handoff"]["requests"] == 3 and 0 <= long["handoff"]["overlap"] <= 1


async def test_without_such_a_node_every_prompt_is_split(loaded):
    assert await moved(loaded, 3, colocate=True)


@pytest.mark.parametrize(
    ("others", "transports"),
    [({"prefill": 0, "decode": 0}, ["local"]), ({"prefill": 0}, ["grpc", "local"]), ({"decode": 0}, ["grpc"])],
)
async def test_a_node_of_both_roles_gives_the_references_answers_alone_or_in_either_role(others, transports, tmp_path):
    settings = {"mixed": 1, "kv_transport": "grpc", "gateway": {"split_tokens": 0}}
    async with start_cluster(tmp_path, corpus=tiny.CORPUS, **others, **settings) as cluster:
        answers = await asyncio.gather(*(ask(cluster.api, case["question"]) for case in tiny.CASES[8:16]))
        assert [answer.transcript for answer in answers] == [case["transcript"] for case in tiny.CASES[8:16]]
        assert any(answer.timings.handoff_bytes for answer in answers) == ("grpc" in transports)
        await assert_logits_of(cluster.gateway, tiny.CASES[8:16])
        status = await cluster.api.status(api.StatusRequest())
        assert status.ready and [each.kv_transport for each in status.nodes if each.role == "decode"] == transports
