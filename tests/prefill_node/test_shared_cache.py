"""The cache tier in a real Valkey or Redis."""

import os
import signal

import pytest
import torch

from msa_core.proto import api
from msa_server.gateway.nodes.requests import Prompt
from prefill_node.shared_cache import redis_place
from prefill_node.shared_cache import store as shared_cache
from tests.support import tiny
from tests.support.cluster import ask, bank_status, compact, delete, generate, put, start_cluster, stats
from tests.support.redis_server import PROGRAM, RedisServer, redis_cluster
from tests.support.reference import ROUNDS, assert_every_steps_logits
from tests.support.steps import greedy

PROMPT = Prompt(range(5, 105))
CASE = tiny.CASES[13]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(redis_place, "_TIMEOUT_SECONDS", 3.0)  # A busy machine mustn't pass for a lost server.
    if not PROGRAM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("neither Valkey nor Redis is installed")
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.kill()


def starting(folder, server, checkpoint=None, **settings):
    return start_cluster(folder, checkpoint, grpc=False, shared_cache=server.url, **settings)


async def written(cluster):
    await cluster.prefill[0].shared.offers.join()
    await cluster.prefill[0].shared.store.written()


async def test_another_node_gets_a_prefix_from_it_and_another_model_does_not(server, tmp_path):
    async with starting(tmp_path, server, corpus=tiny.CORPUS) as cluster:
        expected = await greedy(cluster.gateway, PROMPT, 5)
        await ask(cluster.api, CASE["question"])
        await written(cluster)
    assert all(0 < server.client.ttl(key) <= redis_place.EXPIRY_SECONDS for key in server.client.scan_iter())

    async with starting(tmp_path, server) as cluster:
        torch.testing.assert_close(await greedy(cluster.gateway, PROMPT, 5), expected, **tiny.TOLERANCE)
        assert (await stats(cluster.api)).prefill.shared_cache_hits == 96 * 4
        for entry in (entry for entry in ROUNDS if entry[0] == CASE["index"]):
            await assert_every_steps_logits(cluster.gateway, *entry)
        assert (await stats(cluster.api)).prefill.shared_cache_hits > 96 * 4
    async with starting(tmp_path / "other", server, tiny.variant(tmp_path / "model", rope_theta=1e4)) as cluster:
        await greedy(cluster.gateway, PROMPT, 1)
        assert not (await stats(cluster.api)).prefill.shared_cache_hits


@pytest.mark.usefixtures("server")
async def test_it_may_be_a_redis_cluster(tmp_path):
    with redis_cluster(tmp_path) as servers:
        async with starting(tmp_path / "data", servers[0], corpus=tiny.CORPUS) as cluster:
            expected = await greedy(cluster.gateway, PROMPT, 5)
            await ask(cluster.api, CASE["question"])
            await written(cluster)
        assert all(server.client.dbsize() for server in servers)
        async with starting(tmp_path / "data", servers[1]) as cluster:
            torch.testing.assert_close(await greedy(cluster.gateway, PROMPT, 5), expected, **tiny.TOLERANCE)
            before = sum(server.client.dbsize() for server in servers)
            await delete(cluster.api, "0")
            await compact(cluster.api)
            found = (await stats(cluster.api)).prefill
            assert (found.shared_cache_hits, found.shared_cache_errors) == (96 * 4, 0)
            assert sum(server.client.dbsize() for server in servers) < before


@pytest.mark.parametrize("loss", ["killed", "frozen", "flushed", "garbled", "swapped", "wrong type"])
async def test_losing_it_costs_only_time_and_it_is_used_again_when_back(loss, server, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_cache, "RETRY_SECONDS", 0.0)
    async with starting(tmp_path, server) as cluster:
        expected = await greedy(cluster.gateway, PROMPT, 5)
        await written(cluster)
        keys = server.client.keys()
        values = server.client.mget(keys)
        if loss == "killed":
            server.kill()
        elif loss == "frozen":
            server.process.send_signal(signal.SIGSTOP)
        else:
            server.client.flushall()
            for key, value, other in zip(keys, values, values[1:] + values[:1], strict=True):
                if loss == "wrong type":
                    server.client.lpush(key, value)
                elif loss != "flushed":
                    server.client.set(key, other if loss == "swapped" else value[:-1] + bytes([value[-1] ^ 0x40]))

        engine = cluster.prefill[0].engine
        await engine.reset_cache()
        torch.testing.assert_close(await greedy(cluster.gateway, PROMPT, 5), expected, **tiny.TOLERANCE)
        seen = (await stats(cluster.api)).prefill
        assert not seen.shared_cache_hits and bool(seen.shared_cache_errors) == (loss not in ("flushed", "wrong type"))

        server.start() if loss == "killed" else server.process.send_signal(signal.SIGCONT)
        for _ in range(2):
            await engine.reset_cache()
            await greedy(cluster.gateway, PROMPT, 1)
            await written(cluster)
        assert (await stats(cluster.api)).prefill.shared_cache_hits


async def test_evicting_a_session_or_resetting_clears_it_and_leaves_strangers_keys(server, tmp_path):
    server.client.set("somebody-else", "x")
    async with starting(tmp_path, server, corpus=tiny.CORPUS) as cluster:
        await greedy(cluster.gateway, PROMPT, 1)
        await ask(cluster.api, CASE["question"], session={"id": "s"})
        await written(cluster)
        assert server.client.dbsize() > 7
        await cluster.api.evict_session(api.EvictSessionRequest(id="s"))
        assert server.client.dbsize() == 7
        await cluster.api.reset_cache(api.ResetCacheRequest())
        assert server.client.keys() == [b"somebody-else"]


@pytest.mark.parametrize("deleted", ["bank", "document"])
async def test_what_is_deleted_leaves_every_tier_and_other_banks_stay(deleted, server, tmp_path):
    async def held():
        names = await cluster.prefill[0].shared.store._place._server.keys()
        pools = [node.engine.core.scheduler.pool for node in (*cluster.prefill, *cluster.decode)]
        return [{name.decode().split(":")[-2] for name in names}, *({key.bank for key in p._by_key} for p in pools)]

    async with starting(tmp_path, server, corpus=tiny.CORPUS) as cluster:
        await put(cluster.api, tiny.CORPUS, "doomed")
        for bank in ("default", "doomed"):
            await ask(cluster.api, CASE["question"], bank=bank)
        await written(cluster)
        assert [len(banks) for banks in await held()] == [2, 2, 2]
        if deleted == "bank":
            await cluster.api.delete_bank(api.DeleteBankRequest(name="doomed"))
        else:
            await delete(cluster.api, "3", bank="doomed")
            await compact(cluster.api, "doomed")
        assert await held() == [{(await bank_status(cluster.api)).uuid}] * 3


async def test_it_shares_nothing_between_salts(server, tmp_path):
    async def cached(salt):
        async with starting(tmp_path, server) as cluster:
            completion = await generate(
                cluster.api, token_ids={"ids": [5] * 40}, stopping={"max_tokens": 1}, cache_salt=salt
            )
            await written(cluster)
            return completion.usage.cached_tokens

    assert [await cached(salt) for salt in "aba"] == [0, 0, 32]
