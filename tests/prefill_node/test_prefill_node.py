import asyncio
import threading

import pytest

from msa_core.errors import InvalidArgument, Mismatch
from msa_core.models.llama import LlamaLayer
from msa_core.proto import node
from msa_core.runtime.tasks import queued
from msa_server.gateway.nodes.wire import prompt_message
from tests.support import tiny
from tests.support.cluster import ask, eventually, start_cluster
from tests.support.steps import memory_prompt
from tests.support.transports import prefill_request


async def drain(stream):
    return [message async for message in stream]


async def test_a_batch_makes_one_call_per_shard_and_layer(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, shards=2, grpc=False, corpus=tiny.CORPUS) as cluster:
        calls = []
        for memory in cluster.memory:
            for name in ("score", "fetch"):
                real = getattr(memory, name)
                monkeypatch.setattr(memory, name, lambda r, real=real, name=name: calls.append(name) or real(r))
        prompts = [
            await prompt_message(await memory_prompt(cluster.gateway, case["rounds"][0])) for case in tiny.CASES[:12]
        ]
        await asyncio.gather(*(drain(cluster.prefill[0].prefill(prefill_request(cluster, p))) for p in prompts))
    assert calls.count("score") == calls.count("fetch") == 2 * 2


async def test_a_layers_kv_is_sent_before_the_next_layer_is_done(loaded, monkeypatch):
    received, finish = threading.Semaphore(0), LlamaLayer.finish

    def finish_once_received(*arguments):
        assert received.acquire(timeout=20), "this layer's KV never reached the reader"
        return finish(*arguments)

    monkeypatch.setattr(LlamaLayer, "finish", finish_once_received)
    prefill, requests, layers = loaded.prefill[0], asyncio.Queue(), []
    call = prefill.prefill(prefill_request(loaded, node.Prompt(token_ids=[5, 6, 7])))
    ticket = f"{(await anext(call)).turn.ticket}/0"
    requests.put_nowait(node.PullRequest(transport=node.TRANSPORT_GRPC, ticket=ticket, pieces=4))
    async for response in prefill.sender.pull(queued(requests)):
        [piece] = response.pieces
        layers.append(piece.layer)
        received.release()
        for request in [node.PullRequest(), None][: 1 + (piece.layer == 3)]:
            requests.put_nowait(request)
    assert layers == [0, 1, 2, 3] and (await drain(call))[-1].HasField("token")


async def test_a_reader_that_has_stopped_stalls_no_one_else(loaded):
    frozen = loaded.prefill[0].prefill(prefill_request(loaded, node.Prompt(token_ids=[5] * 500)))
    await anext(frozen)
    assert (await ask(loaded.api, tiny.CASES[0]["question"])).transcript == tiny.CASES[0]["transcript"]
    assert not loaded.prefill[0].engine.core.scheduler.pool.in_use
    await frozen.aclose()
    await eventually(lambda: not loaded.prefill[0].sender._tickets)


@pytest.mark.parametrize(
    ("fields", "difference"),
    [
        ({"fingerprint": {"weights": "abc"}}, "weights abc"),
        ({"fingerprint": {"dtype": "bfloat16"}}, "dtype bfloat16"),
        ({"block_size": 32}, "block size 32 against 16"),
    ],
)
async def test_a_mismatched_decode_node_is_refused_by_name(loaded, fields, difference):
    with pytest.raises(Mismatch, match=difference):
        await drain(loaded.prefill[0].prefill(prefill_request(loaded, node.Prompt(token_ids=[5]), **fields)))


async def test_a_bad_prompt_does_not_fail_its_neighbours(loaded):
    good = await prompt_message(await memory_prompt(loaded.gateway, tiny.CASES[0]["rounds"][0]))
    bad = [node.Prompt.FromString(good.SerializeToString()) for _ in range(4)]
    bad[0].token_ids.append(608)
    bad[1].memory.routing_indices.append(999)
    bad[2].memory.layers.append(1)
    bad[3].memory.top_k = 0
    calls = (drain(loaded.prefill[0].prefill(prefill_request(loaded, prompt))) for prompt in [good, *bad])
    first, *rest = await asyncio.gather(*calls, return_exceptions=True)
    assert first[-1].token.id == tiny.CASES[0]["rounds"][0]["segments"][0]["ids"][0]
    assert [type(error) for error in rest] == [InvalidArgument] * 4
