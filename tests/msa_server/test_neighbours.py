"""One caller's request, however bad or however many, neither fails another's nor holds it up."""

import asyncio
import contextlib
import threading
from dataclasses import replace

import pytest
import torch

from decode_node.speculation.speculator import LookupSpeculator
from memory_node.storage.shard import Shard
from msa_core.engine.executor import Executor
from msa_core.errors import DeadlineExceeded, Exhausted, InvalidArgument, Unavailable
from msa_core.proto import api
from msa_core.rpc.services import MESSAGE_BYTES
from msa_core.runtime.tasks import all_of, running, stream_of
from msa_server.client.connection import connect
from msa_server.gateway.answering.view import Scope
from msa_server.gateway.nodes.wire import memory_message
from msa_server.gateway.text.tokenizer import WINDOW_CHARACTERS, Tokenizer
from prefill_node.wire import read_memory
from tests.support import tiny
from tests.support.cluster import ask, eventually, generate, listed, put, search, start_cluster
from tests.support.models import random_adapter, tiny_backbone
from tests.support.web import serving_http

CASES = tiny.CASES[:5]


async def innocents(client):
    answers = await all_of(ask(client, case["question"]) for case in CASES)
    assert [answer.transcript for answer in answers] == [case["transcript"] for case in CASES]


async def beside_innocents(client, *culprits):
    """Returns the culprits' errors."""
    *errors, outcome = await asyncio.gather(*culprits, innocents(client), return_exceptions=True)
    assert outcome is None, outcome
    return errors


@pytest.mark.parametrize("layers", [None, [3]], ids=["before routing", "after routing"])
async def test_an_adapter_that_overflows_fails_only_its_own_requests(layers, build, tmp_path):
    random_adapter(
        tiny_backbone(),
        tmp_path / "wild",
        spread=1e25,
        layers_to_transform=layers,
        target_modules=["k_proj", "v_proj", "up_proj"],
    )
    settings = {"adapters": f"wild={tmp_path / 'wild'}", "kv_tokens": 4096}
    async with start_cluster(tmp_path, grpc=False, one_engine=True, corpus=tiny.CORPUS, **settings) as cluster:
        wild = {"decoding": {"adapter": "wild"}}
        errors = await beside_innocents(
            cluster.api,
            ask(cluster.api, CASES[0]["question"], **wild),
            generate(cluster.api, text="Once upon " * 400, sampling={"temperature": 1}, **wild),
        )
        assert all(isinstance(error, InvalidArgument) and "overflows" in str(error) for error in errors), errors
        await innocents(cluster.api)  # In the blocks that the others left.


async def test_a_query_that_a_shard_refuses_fails_no_other_of_its_batch(loaded, monkeypatch):
    require, batches = Shard.require_answerable, []

    def refusing(shard, queries):
        batches.append([query.top_k for query in queries])
        if 3 in batches[-1]:
            raise Unavailable("shard 0 has purged version 1")
        require(shard, queries)

    monkeypatch.setattr(Shard, "require_answerable", refusing)
    for attempt in range(20):  # Whether the two kinds meet in one batch is a matter of timing.
        culprits = [ask(loaded.api, case["question"], routing={"top_k": 3}, cache_salt=str(attempt)) for case in CASES]
        assert all("purged version" in str(error) for error in await beside_innocents(loaded.api, *culprits))
        if any(3 in batch and len(set(batch)) > 1 for batch in batches):
            return
    pytest.fail("no refused query ever shared a batch with another")


async def test_a_request_that_breaks_a_step_fails_no_other_in_it(tmp_path, monkeypatch):
    launch, sizes = Executor.launch, []

    def breaking(executor, batch):
        if any(run.sequence.stopping.max_tokens == 777 and run.sequence.generated > 9 for run in batch.runs):
            sizes.append(len(batch.runs))
            raise RuntimeError("a bug")
        return launch(executor, batch)

    monkeypatch.setattr(Executor, "launch", breaking)
    async with start_cluster(tmp_path, grpc=False, one_engine=True) as cluster:

        def run(tokens):
            return generate(cluster.api, text="Once", stopping={"max_tokens": tokens, "ignore_eos": True})

        alone = await run(200)
        together, error = await asyncio.gather(run(200), run(777), return_exceptions=True)
    assert together.token_ids == alone.token_ids and "a bug" in str(error) and sizes == [2, 1]


async def test_answers_go_on_when_speculation_fails(tmp_path, monkeypatch):
    failures = []
    monkeypatch.setattr(LookupSpeculator, "drafts", lambda *_: failures.append(1) or 1 / 0)
    async with start_cluster(tmp_path, grpc=False, corpus=tiny.CORPUS) as cluster:
        await innocents(cluster.api)
    assert failures == [1]


LONG = ("so it goes " * 200_000)[:1_999_000]


@pytest.mark.parametrize(
    "call",
    [
        lambda client: ask(client, LONG),
        lambda client: ask(client, "Who?", system=LONG),
        lambda client: ask(client, "Who?", history=[{"role": "ROLE_USER", "text": LONG[:19_000]}] * 100),
        lambda client: search(client, LONG),
        lambda client: generate(client, text=LONG),
        lambda client: generate(client, chat={"message": LONG}),
        lambda client: put(client, [LONG], bank="unsplit", passage_tokens=0),
    ],
    ids=["ask", "system", "history", "search", "generate", "chat", "document"],
)
async def test_a_text_far_beyond_the_context_is_refused_off_the_loop_and_mostly_unread(call, loaded, tokenized):
    with pytest.raises(InvalidArgument, match="limit is 32768"):
        await call(loaded.api)
    assert sum(size for size, _ in tokenized) < len(LONG) / 10 and not any(on_loop for _, on_loop in tokenized)


@pytest.fixture
def tokenized(monkeypatch):
    """The size of each long text that is tokenised from now on, and whether that held up the event loop."""
    calls, ids, encode = [], Tokenizer.ids, Tokenizer.encode

    def note(size):
        calls.extend([(size, threading.current_thread() is threading.main_thread())] * (size > 4000))

    monkeypatch.setattr(Tokenizer, "ids", lambda self, text: note(len(text)) or ids(self, text))
    monkeypatch.setattr(Tokenizer, "encode", lambda self, pieces: note(sum(map(len, pieces))) or encode(self, pieces))
    return calls


@pytest.mark.parametrize("kind", ["native", "adapted"])
async def test_long_texts_that_fit_are_tokenised_off_the_loop_and_documents_by_the_window(kind, tmp_path, tokenized):
    model = tiny.checkpoint() if kind == "native" else tiny.ordinary(tmp_path / "model")
    async with start_cluster(tmp_path, model, grpc=False, corpus=tiny.CORPUS[:4]) as cluster:
        await ask(cluster.api, LONG[:4500], routing={"top_k": 1}, stopping={"max_tokens": 2})
        await search(cluster.api, LONG[:4500])
        await put(cluster.api, {"long": LONG[:300_000]}, background=True)
        assert (await listed(cluster.api))["long"] == LONG[:300_000]
    assert max(size for size, _ in tokenized) == WINDOW_CHARACTERS and not any(on_loop for _, on_loop in tokenized)


@pytest.mark.parametrize("by", ["connection", "key"])
@pytest.mark.parametrize("one_engine", [True, False], ids=["one engine", "two"])
async def test_a_caller_who_fills_the_gateway_and_the_pool_leaves_another_its_turn(by, one_engine, tmp_path):
    async def new_key(client, name):
        key = api.Key(name=name, grants=[{"bank": "*", "scope": api.SCOPE_ADMIN}])
        return (await client.create_key(api.CreateKeyRequest(key=key))).secret

    def run(client, tokens):
        return generate(client, text="Once", stopping={"max_tokens": tokens, "ignore_eos": True})

    settings = {"gateway": {"max_requests": 24}, "max_num_seqs": 4, "one_engine": one_engine}
    async with start_cluster(tmp_path, **settings) as cluster, contextlib.AsyncExitStack() as stack:
        expected = await run(cluster.api, 20)
        secret = await new_key(cluster.api, "greedy") if by == "key" else ""
        # With a key, more connections gain nothing.
        greedy = [
            await stack.enter_async_context(connect(cluster.address, secret, attempts=1))
            for _ in range(24 if secret else 1)
        ]
        other = await stack.enter_async_context(
            connect(cluster.address, secret and await new_key(greedy[0], "other"), attempts=1)
        )
        async with running(all_of(run(greedy[n % len(greedy)], 30_000) for n in range(24))) as flood:
            await eventually(lambda: len(cluster.decode[0].engine.core.requests) == 24)
            with pytest.raises(Exhausted):
                await run(greedy[0], 1)
            assert (await run(other, 20)).token_ids == expected.token_ids
            assert not flood.done() and cluster.gateway.requests.count == 24


async def test_a_stalled_upload_holds_up_no_writer_and_times_out(tmp_path):
    async def stalling(first):
        yield first
        await asyncio.Event().wait()

    model = tiny.ordinary(tmp_path / "model")
    async with (
        start_cluster(tmp_path, model, gateway={"upload_seconds": 1.5}) as cluster,
        serving_http(cluster.gateway) as web,
    ):
        first = api.PutDocumentsRequest(bank="new", documents=[{"id": "first", "text": "It came."}])
        host, _, port = web.url.removeprefix("http://").partition(":")
        reader, writer = await asyncio.open_connection(host, port)
        writer.write(
            b"POST /v1/banks/new/documents HTTP/1.1\r\nhost: localhost\r\n"
            b"content-type: application/json\r\ncontent-length: 99\r\n\r\n{"
        )
        stalled = asyncio.gather(
            cluster.api.put_documents(stalling(first)),
            cluster.api.restore_bank(stalling(api.RestoreBankRequest(data=b"MSA"))),
            return_exceptions=True,
        )
        await put(cluster.api, {"second": "So did this."}, bank="new")
        assert all(isinstance(error, DeadlineExceeded) and "stalled" in str(error) for error in await stalled)
        assert b" 504 " in await reader.readline()
        writer.close()
        assert (await listed(cluster.api, "new")).keys() == {"first", "second"}


async def test_a_message_beyond_the_limit_is_too_large_and_not_an_overload(loaded):
    large = "x" * (MESSAGE_BYTES + 1)
    for call in (
        lambda: search(loaded.api, large),
        lambda: ask(loaded.api, large),
        lambda: loaded.api.put_documents(stream_of([api.PutDocumentsRequest(documents=[{"id": "a", "text": large}])])),
    ):
        with pytest.raises(InvalidArgument, match=r"too large.*64 MiB"):
            await call()


async def test_a_keys_rate_holds_over_all_gateways_together(tmp_path, catalog):
    async with start_cluster(tmp_path, catalog=catalog, grpc=False) as cluster, cluster.another_gateway() as other:
        grants = [{"bank": "*", "scope": api.SCOPE_ADMIN}]
        await cluster.gateway.create_key(api.CreateKeyRequest(key={"name": "slow", "grants": grants, "rate": 0.01}))
        await other.keyring.refresh()
        [key] = other.keyring.every()
        rates = [cluster.gateway._rates, other._rates]
        await eventually(lambda: all("slow" in each._spent for each in rates))
        rates[0].charge(key, 1)
        await eventually(lambda: rates[1]._spent["slow"])
        with pytest.raises(Exhausted, match=r"limited to 0\.01"):
            rates[1].charge(key, 1)
        assert -0.5 < rates[0]._bucket(key).credit < 0.5  # Its own request isn't charged again.


async def test_a_batchs_filters_may_be_larger_together_than_any_message(loaded):
    view = (await loaded.gateway.models.current.strategies.open(Scope())).view
    message = memory_message(view.memory())
    await view.shards.locate(message)
    config = loaded.prefill[0].engine.model.decoder.config

    async def found(number):
        """With a filter as long as that of a bank of ten million."""
        allowed = (1 << number % 40).to_bytes(1_250_000 + number, "little")
        query = torch.ones(1, 1, config.kv_heads, config.head_dim)
        ranking = await loaded.prefill[0]._shards.score(replace(read_memory(message), allowed=allowed), 2, query, 4)
        return [hit.number for hit in ranking.hits]

    scans = loaded.memory[0]._stats.scans
    assert await all_of(map(found, range(60))) == [[number % 40] for number in range(60)]
    assert loaded.memory[0]._stats.scans == scans + 1
