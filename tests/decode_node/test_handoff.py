"""When a decode node holds blocks for a handoff, and when it lets them go."""

import asyncio
import contextlib

import pytest

from msa_core.engine.sequence import Status
from msa_core.errors import Unavailable
from msa_core.proto import api
from msa_core.runtime.tasks import cancel, to_the_end
from msa_core.sampling.params import Stopping
from msa_core.transport.streamed import Streamed
from tests.support import tiny
from tests.support.cluster import ask, eventually, generate, stall_prompts, start_cluster, stats
from tests.support.reference import assert_logits_of

SLOT_BYTES = 2 * 2 * 32 * 4


def request(token, length=40, max_tokens=4):
    return {"token_ids": {"ids": [token] * length}, "stopping": {"max_tokens": max_tokens, "ignore_eos": True}}


def hold_first_read(monkeypatch):
    """It is beyond recall, like a network card's write. Returns an event for its start, and its gate."""
    began, gate, read = asyncio.Event(), asyncio.Event(), Streamed.read

    async def late(transport, address, landings):
        await gate.wait()
        for _, rows in landings:
            rows.write(memoryview(b"\xff" * rows.size))

    async def held(*arguments):
        if began.is_set():
            return await read(*arguments)
        began.set()
        return await to_the_end(late(*arguments))

    monkeypatch.setattr(Streamed, "read", held)
    return began, gate


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
async def test_blocks_that_a_write_may_still_land_in_go_to_nobody_else(ending, tmp_path, monkeypatch):
    settings = {"kv_transport": "grpc", "kv_tokens": 64, "transfer_seconds": 1.0, "gateway": {"attempts": 1}}
    async with start_cluster(tmp_path, **settings) as cluster:
        expected = (await generate(cluster.api, **request(6))).token_ids
        await cluster.api.reset_cache(api.ResetCacheRequest())
        began, gate = hold_first_read(monkeypatch)
        gone = asyncio.create_task(generate(cluster.api, **request(5)))
        await began.wait()
        if ending == "cancel":
            await cancel(gone)
        else:
            with pytest.raises(Unavailable, match="took more than 1 s"):
                await gone
        await eventually(lambda: not cluster.decode[0].requests)

        heir = asyncio.create_task(generate(cluster.api, **request(6)))
        await eventually(lambda: cluster.decode[0].engine.core.scheduler.waiting)
        assert cluster.blocks_in_use == 3
        gate.set()
        assert (await heir).token_ids == expected
        await eventually(lambda: not cluster.blocks_in_use and not cluster.prefill[0].sender._tickets)


async def test_what_arrives_for_a_request_that_has_since_begun_again_is_dropped(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, kv_transport="grpc") as cluster:
        expected = await generate(cluster.api, **request(5, 41))
        await cluster.api.reset_cache(api.ResetCacheRequest())
        began, gate = hold_first_read(monkeypatch)
        asking = asyncio.create_task(generate(cluster.api, **request(5)))
        await began.wait()
        [[waiting], engine] = cluster.decode[0].requests, cluster.decode[0].engine
        engine.send(engine.core.scheduler.rewind, waiting, 0, [5], Stopping(4))
        await engine.settled()
        gate.set()
        await asking
        assert waiting.tokens[41:] == list(expected.token_ids)


async def test_no_blocks_are_held_for_prompts_that_wait_in_prefills_queue(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, step_tokens=64) as cluster:
        with monkeypatch.context() as patch:
            stall_prompts(patch)
            asking = asyncio.gather(*(generate(cluster.api, **request(token, 64)) for token in range(5, 15)))
            await eventually(lambda: len(cluster.prefill[0].requests) == 10 and cluster.blocks_in_use == 8)
            await asyncio.sleep(0.3)
            assert cluster.blocks_in_use == 8  # Of the one that runs, and the next.
            assert (await cluster.prefill[0].info(None)).status.load_tokens == 640
        await cluster.prefill[0].engine.settled()
        assert [len(each.token_ids) for each in await asking] == [4] * 10


async def test_prompts_whose_decode_node_is_full_hold_nothing_on_prefill_and_keep_no_other_waiting(tmp_path):
    async with start_cluster(tmp_path, step_tokens=64, max_num_seqs=1) as cluster:
        async with contextlib.aclosing(cluster.api.generate(api.GenerateRequest(**request(5, 8, 30_000)))) as endless:
            await anext(endless)
            blocked = asyncio.gather(*(generate(cluster.api, **request(token, 64)) for token in range(6, 12)))
            await eventually(lambda: len(cluster.decode[0].engine.core.scheduler.waiting) == 6)
            assert all(each.status is Status.WAITING for each in cluster.prefill[0].requests)
        assert len(await blocked) == 6


async def test_a_transfer_that_breaks_off_is_an_error_and_the_next_is_whole(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, grpc=False, corpus=tiny.CORPUS) as cluster:
        sender = cluster.prefill[0].sender
        pull = sender.pull

        async def broken(requests):
            async with contextlib.aclosing(pull(requests)) as responses:
                response = await anext(responses)
                del response.pieces[1:]
                yield response

        await ask(cluster.api, tiny.CASES[0]["question"])
        with monkeypatch.context() as patch:
            patch.setattr(sender, "pull", broken)
            with pytest.raises(Unavailable, match=r"3 piece\(s\) short"):
                await ask(cluster.api, tiny.CASES[12]["question"])
        await eventually(lambda: cluster.blocks_in_use == 0 and not sender._tickets)
        await assert_logits_of(cluster.gateway, [tiny.CASES[12]])


async def test_an_answer_says_how_much_kv_was_moved_and_cached_tokens_are_not(tmp_path):
    async with start_cluster(tmp_path) as cluster:
        first, again = [(await generate(cluster.api, **request(5))).timings for _ in range(2)]
        assert (first.handoff_bytes, again.handoff_bytes) == (40 * 4 * SLOT_BYTES, 8 * 4 * SLOT_BYTES)
        assert 0 <= first.handoff_overlapped_seconds <= first.handoff_seconds < first.prefill_seconds
        assert (await stats(cluster.api)).decode.handoff_bytes == 48 * 4 * SLOT_BYTES
