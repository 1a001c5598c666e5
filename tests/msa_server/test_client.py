"""The Python client, as programs use it."""

import asyncio
import inspect
import subprocess
import sys
import textwrap

import pytest

import msa_server
from msa_core.proto import api
from msa_server import (
    Answer,
    AsyncClient,
    Citation,
    Client,
    DeadlineExceeded,
    Document,
    InvalidArgument,
    NotFound,
    Round,
    Text,
    Unauthenticated,
    Unavailable,
)
from msa_server.gateway.banks.directory import BankDirectory
from tests.support import tiny
from tests.support.cluster import ask, eventually, start_cluster
from tests.support.files import write

QUESTION = tiny.CASES[0]["question"]
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture
async def client(loaded):
    async with AsyncClient(loaded.address) as opened:
        yield opened


def python(script):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 0, result.stderr
    return result


def test_importing_it_loads_nothing_heavy():
    modules = python("import sys; from msa_server import Client; print(*sys.modules)").stdout.split()
    assert not {"torch", "transformers", "numpy", "sqlalchemy", "fastapi", "pydantic", "typer", "rich"} & set(modules)


def test_both_clients_have_the_same_calls():
    calls = [name for name in vars(AsyncClient) if not name.startswith("_")]
    assert sorted(calls) == sorted(name for name in vars(Client) if not name.startswith("_"))
    for name in calls:
        assert (
            inspect.signature(getattr(Client, name)).parameters
            == inspect.signature(getattr(AsyncClient, name)).parameters
        )


async def test_an_answer_is_typed_and_its_stream_adds_up_to_it(client):
    answer = await client.ask(QUESTION)
    *events, last = [event async for event in client.stream(QUESTION)]
    assert (str(answer), answer.finish_reason, last.transcript) == ("Orla Venn", "stop", tiny.CASES[0]["transcript"])
    assert answer.citations == [Citation("26", 26, tiny.CORPUS[26], "", msa_server.Span(0, 32), None, {}, None, "", [])]
    assert "".join(event.text for event in events if isinstance(event, Text)) == answer.text
    assert [event for event in events if isinstance(event, Round)] == last.rounds and isinstance(last, Answer)


async def test_explain_names_each_hits_document_and_accounts_for_the_time(client):
    answer = await client.ask(tiny.CASES[12]["question"], explain=True)
    hits = [hit for routed in answer.rounds for selection in routed.selections for hit in selection.hits]
    assert len(answer.rounds) > 1 and all(hit.id == str(hit.number) for hit in hits)
    stages = [seconds for routed in answer.rounds for seconds in vars(routed.timings).values()]
    assert min(stages) > 0 and sum(stages) <= answer.timings.total_seconds
    before_decoding = sum(r.timings.routing_seconds + r.timings.prefill_seconds for r in answer.rounds)
    assert before_decoding == pytest.approx(answer.timings.prefill_seconds)


async def test_options_reach_the_gateway(client, loaded):
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    answer = await client.ask(
        QUESTION, system="Be brief.", history=turns, select=[3, 26], temperature=2, sample_top_k=5, seed=1, max_tokens=9
    )
    expected = await ask(
        loaded.api,
        QUESTION,
        system="Be brief.",
        history=[{"role": api.ROLE_USER, "text": "Hello"}, {"role": api.ROLE_ASSISTANT, "text": "Hi"}],
        routing={"selections": {"numbers": [3, 26]}},
        sampling={"temperature": 2, "top_k": 5, "seed": 1},
        stopping={"max_tokens": 9},
    )
    assert answer.transcript == expected.transcript
    assert (await client.ask(QUESTION, stop=" Venn")).text == "Orla"


async def test_a_batch_keeps_its_order_and_holds_a_failure_in_its_place(client):
    first, failure, last = await client.batch([QUESTION, " ", tiny.CASES[1]["question"]], concurrency=2)
    assert [first.transcript, last.transcript] == [case["transcript"] for case in tiny.CASES[:2]]
    assert isinstance(failure, InvalidArgument) and "empty" in str(failure)


async def test_documents_and_banks(loaded, tmp_path):
    write(tmp_path / "notes" / "a.md", "From a file")
    write(tmp_path / "notes" / "bad.json", "[1")
    async with AsyncClient(loaded.address, bank="python") as client:
        assert (await client.create_bank("python", passage_tokens=50)).settings["passage_tokens"] == 50
        described = Document("d", "Described", "Title", {"year": 2020, "tags": ["x"]})
        assert (await client.add(iter([described]))).added == (await client.add({"p": "Plain"})).added == 1
        with pytest.warns(UserWarning, match=r"bad\.json"):
            added = await client.add_files(tmp_path / "notes", metadata={"year": 2024})
        assert added.added == 1 and added.problems and await client.get("d") == described
        assert [hit.id for hit in (await client.search("q", filter={"year": {"$gt": 2020}})).hits] == ["notes/a.md"]
        assert await client.delete("p", "d") == 2
        assert [document.text async for document in client.documents()] == ["From a file"]
        assert (await client.get("26", bank="default")).text == tiny.CORPUS[26]
        await client.delete_bank("python")
        status = await client.status()
        assert "python" not in [bank.name for bank in await client.banks() + status.banks]
        assert status.ready and [shard.state for shard in status.shards] == ["active"] * 2
    with pytest.raises(Unavailable, match="closed"):
        await client.banks()


@pytest.mark.parametrize(
    ("call", "kind", "named"),
    [
        (lambda c: c.get("nothing"), NotFound, "nothing"),
        (lambda c: c.ask("q", bank="nowhere"), NotFound, "nowhere"),
        (lambda c: c.add_files("no/such/folder"), NotFound, "no/such/folder"),
        (lambda c: c.ask("q", max_token=1), TypeError, "no option 'max_token'"),
        (lambda c: c.ask("q", max_tokens=2**40), InvalidArgument, "out of range"),
        (lambda c: c.ask("\ud800"), InvalidArgument, "surrogate"),
        (lambda c: c.ask("q", history=["Hello"]), InvalidArgument, "each turn"),
        (lambda c: c.search("q", filter="team=ops"), InvalidArgument, "a filter is a dict"),
        (lambda c: c.batch("one question"), InvalidArgument, "a list"),
        (lambda c: c.add(["bare text"]), InvalidArgument, "is a Document"),
        (lambda c: c.add({"a": None, "b": 3}, bank="bad"), InvalidArgument, "the document 'a'"),
    ],
)
async def test_errors_are_typed_and_name_their_cause(client, call, kind, named):
    with pytest.raises(kind, match=named):
        await call(client)


async def test_a_timeout_ends_the_request_but_never_the_callers_own_code(loaded):
    async with AsyncClient(loaded.address, timeout=0.5) as client:
        with pytest.raises(DeadlineExceeded, match=r"0\.5 s"):
            await client.ask(QUESTION, **ENDLESS)
        slept = False
        with pytest.raises(DeadlineExceeded):
            async for _ in client.stream(QUESTION, timeout=2, **ENDLESS):
                await asyncio.sleep(0 if slept else 2.1)
                slept = True
        assert slept
    await eventually(lambda: not loaded.blocks_in_use)


async def test_a_write_is_tried_again_unless_its_documents_can_be_read_only_once(client, loaded, monkeypatch):
    async def flaky(*arguments):
        monkeypatch.undo()
        raise Unavailable("not now")

    monkeypatch.setattr(BankDirectory, "create", flaky)
    assert (await client.add({"a": "text"}, bank="again")).added == 1
    monkeypatch.setattr(BankDirectory, "create", flaky)
    with pytest.raises(Unavailable, match="not now"):
        await client.add(iter([Document("b", "text")]), bank="again")


async def test_the_address_and_the_key_come_from_the_environment(tmp_path, monkeypatch):
    async with start_cluster(tmp_path) as cluster:
        key = api.Key(name="root", grants=[{"bank": "*", "scope": api.SCOPE_ADMIN}])
        monkeypatch.setenv("MSA_API_KEY", (await cluster.api.create_key(api.CreateKeyRequest(key=key))).secret)
        monkeypatch.setenv("MSA_SERVER", cluster.address)
        async with AsyncClient() as known, AsyncClient(api_key="") as unknown:
            assert await known.banks() == []
            with pytest.raises(Unauthenticated):
                await unknown.banks()


async def test_the_blocking_client_serves_threads_and_leaving_a_stream_cancels_it(loaded, caplog):
    def leave():
        return next(loaded.blocks_in_use for event in client.stream(QUESTION, **ENDLESS) if isinstance(event, Text))

    with Client(loaded.address) as client:
        answers = await asyncio.gather(*(asyncio.to_thread(client.ask, case["question"]) for case in tiny.CASES[:4]))
        assert [answer.transcript for answer in answers] == [case["transcript"] for case in tiny.CASES[:4]]
        assert await asyncio.to_thread(leave)
        await eventually(lambda: not loaded.blocks_in_use, 5)
    assert not caplog.text


def test_embedded_it_works_in_a_running_loop_survives_ctrl_c_and_a_rerun_and_exits_quietly(tmp_path):
    result = python(f"""
        import asyncio, os, signal, threading, time
        from msa_server import Client

        def opened():
            return Client.embedded({str(tiny.CORPUS_FILE)!r}, model={str(tiny.MODEL)!r}, device="cpu")

        async def cell():
            return opened()

        client = asyncio.run(cell())
        client = opened()
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            list(client.stream("q", max_tokens=30_000, ignore_eos=True))
        except KeyboardInterrupt:
            print(client.ask({QUESTION!r}), sum(node.kv_blocks_in_use for node in client.status().nodes))
    """)
    assert result.stdout == "Orla Venn 0\n"
    assert not result.stderr.replace("Encoding…\n", "")
