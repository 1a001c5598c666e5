"""Conversation memory, expiry, deleting by filter, recency, and keys that are confined to a filter."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msa_core.errors import InvalidArgument, NotFound, PermissionDenied
from msa_core.proto import api
from msa_server import AsyncClient, Document
from msa_server.gateway.catalog import reading
from msa_server.gateway.catalog.filters import holds, parse_filter
from msa_server.gateway.ranking.recency import revision_of
from msa_server.gateway.text.templates import Passage
from tests.support import tiny
from tests.support.cluster import compact, eventually, restore, snapshot, start_cluster
from tests.support.command import msa, msa_json
from tests.support.files import write
from tests.support.web import http_client, openai_client, serving_http

ANN, BOB = "ann@example.com", "Bob / 42"
BRIEF = {"max_tokens": 2, "min_relevance": 0, "top_k": 9}


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memories")
    async with start_cluster(folder, tiny.ordinary(folder / "model")) as started:
        yield started


@pytest.fixture
async def client(cluster, request):
    async with AsyncClient(cluster.address, bank=request.node.name[:60].partition("[")[0]) as opened:
        yield opened


async def found(client, **options):
    return sorted(hit.text for hit in (await client.search("anything", limit=99, **options)).hits)


async def ids(client, **options):
    return [document.id async for document in client.documents(**options)]


async def test_a_user_recalls_their_own_memories_and_nobody_elses(client):
    assert await found(client, user=ANN) == [] and not (await client.ask("Hi?", user=ANN, max_tokens=1)).notices
    await client.add({"rules": "Shared."})
    await client.remember("For all.")
    kept = await client.remember({"role": "user", "content": "I am Ann.", "time": "2020-02-03T04:05"}, user=ANN)
    await client.remember({"role": "user", "name": "Bob", "content": "Mine."}, user=BOB)

    shared = ["For all.", "Shared."]
    assert await found(client) == await found(client, user="ANN@example.com") == shared
    assert await found(client, user=ANN) == [*shared, "User: I am Ann."]
    assert await found(client, user=BOB, filter={"memory_of": ANN}) == []
    assert "[2020-02-03 04:05] User: I am Ann." in (await client.ask("Who?", user=ANN, **BRIEF)).transcript
    for question in ("Who?", "Summarise the document"):
        assert "Ann" not in (await client.ask(question, user=BOB, **BRIEF)).transcript
    [hit] = (await client.search("Ann", user=ANN, filter={"memory_of": ANN})).hits
    with pytest.raises(NotFound):
        await client.ask("Who?", user=BOB, select=[hit.number])
    assert [hit.id] == kept

    assert (await client.forget(ANN), await client.forget(ANN), await found(client, user=ANN)) == (1, 0, shared)


async def test_a_native_model_too_sees_only_its_users_memories(tmp_path):
    case = tiny.CASES[0]
    async with start_cluster(tmp_path) as cluster, AsyncClient(cluster.address) as client:
        await client.remember(*tiny.CORPUS, user=ANN)
        own, other = await client.ask(case["question"], user=ANN), await client.ask(case["question"], user=BOB)
    assert f"[{datetime.now(UTC):%Y-%m-%d} " in own.transcript and own.citations
    assert not other.citations and not any(layer.hits for routed in other.rounds for layer in routed.selections)


async def test_a_chat_keeps_its_turns_only_if_asked_and_each_only_once(cluster, client):
    async def chat(*texts, **memory):
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        options = {"max_tokens": 1, "logit_bias": {70: 100}, "extra_body": {"memory": {"bank": client.bank, **memory}}}
        return (await sdk.chat.completions.create(model="default", messages=messages, user=ANN, **options)).choices[0]

    async with serving_http(cluster.gateway) as server, openai_client(server) as sdk:
        await chat("Unkept.", user=ANN)
        reply = (await chat("One.", remember=True)).message.content
        first = [document async for document in client.documents()]
        await chat("One.", reply, "Two.", remember=True, ttl=3600)
    kept = {document.text: document async for document in client.documents(filter={"memory_of": ANN})}
    assert set(kept) == {"User: One.", f"Assistant: {reply}", "User: Two."}
    assert kept["User: One."].time == first[0].time < kept["User: Two."].time < kept["User: Two."].expires
    with pytest.raises(InvalidArgument, match="needs a `user`"):
        await client.ask("Who?", remember=True)


@pytest.mark.parametrize(
    ("earlier", "later", "question", "revises"),
    [
        ("I live in Berlin.", "I moved to Lisbon.", "Where do I live?", True),
        ("The code is 12.", "The code is 34.", "What is the code?", True),
        ("My number is 1.", "My new number is 2.", "What is my number?", True),
        ("I live in Berlin.", "I moved to Lisbon.", "Where did I live before?", False),
        ("I live in Berlin.", "My sister moved to Rome.", "Where do I live?", False),
        ("I live in Berlin.", "I visited Paris.", "Where do I live?", False),
        ("My sister lives in Rome.", "My brother lives in Rome.", "Where does my sister live?", False),
        ("Ann: I live in Berlin.", "Bob: I moved to Lisbon.", "Where does Ann live?", False),
    ],
)
def test_which_memory_revises_which(earlier, later, question, revises):
    old, new = (
        Passage(9 - at, "id", "", text, metadata={"memory_of": ""}, time=at) for at, text in enumerate([earlier, later])
    )
    assert (revision_of(old, [new], question) is new) == revises and not revision_of(new, [old], question)


async def test_documents_expire_at_once_and_are_then_deleted_and_purged(tmp_path, catalog):
    async with start_cluster(tmp_path, catalog=catalog) as cluster, AsyncClient(cluster.address) as client:
        await client.add({"brief": "Soon gone.", "renewed": "Stays."}, ttl=3600)
        assert (await client.add({"renewed": "Stays."})).replaced == 1
        await restore(cluster.api, await snapshot(cluster.api), name="copy")
        original, copy = await client.get("brief"), await client.get("brief", bank="copy")
        assert (copy.time, copy.expires) == (original.time, original.expires) and copy.expires

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(reading, "time", type("Later", (), {"time": lambda: time.time() + 3601}))
            assert await ids(client) == ["renewed"] and await found(client) == ["Stays."]
            with pytest.raises(NotFound):
                await client.get("brief")

        await client.add({"brief": "Soon gone."}, ttl=0.01)

        async def is_deleted():
            return [bank.documents for bank in await client.banks() if bank.name == "default"] == [1]

        await eventually(is_deleted)
        await client.delete_bank("copy")
        await compact(cluster.api)
        assert not any(b"Soon gone" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
        for ttl in (0, -1, float("nan"), 1e300):
            with pytest.raises(InvalidArgument, match="time to live"):
                await client.add({"a": "a"}, ttl=ttl)


async def test_a_filter_deletes_what_it_lists_and_never_everything_by_accident(client):
    await client.add([Document(f"Doc {n}", "text", title="Straße" * (n == 3), metadata={"n": n}) for n in range(5)])
    await client.add([Document("Doc 4", "other", metadata={"n": 0})])
    assert (await ids(client, match="oc 2"), await ids(client, match="STRASSE")) == (["Doc 2"], ["Doc 3"])
    assert await client.delete(filter={"n": {"$gte": 2}}) == 2 and await ids(client) == ["Doc 0", "Doc 1", "Doc 4"]
    for names, filter in (((), {}), (("Doc 0",), {"n": 1})):
        with pytest.raises(InvalidArgument, match="either ids"):
            await client.delete(*names, filter=filter)
    assert await client.delete(filter={"n": 1}, bank="default") == await client.delete() == 0


async def test_the_later_of_two_memories_leads_and_their_echoes_do_not(smol, tmp_path):
    async with start_cluster(tmp_path, smol, one_engine=True) as cluster, AsyncClient(cluster.address) as client:
        for text in ("I live in Berlin.", "My cat is called Miso.", "Where do I live?", "I moved to Lisbon."):
            await client.ask(text, user=ANN, remember=True, max_tokens=16)
        for _ in range(2):
            answer = await client.ask("Where do I live?", user=ANN, remember=True, max_tokens=24)
            assert [cited.text for cited in answer.citations] == ["User: I moved to Lisbon.", "User: I live in Berlin."]
            assert "Lisbon" in answer.text
        assert (await client.ask("Where do I live?", max_tokens=1)).finish_reason == "nothing_relevant"


@pytest.mark.parametrize("rerank", [True, False])
async def test_a_half_life_prefers_the_recent_among_equals(client, rerank, smol):
    await client.create_bank(f"recent-{rerank}", **tiny.WITH_RERANKER)
    client.bank, now = f"recent-{rerank}", datetime.now(UTC)
    await client.add([Document(f"{days}", "The same.", time=str(now - timedelta(days))) for days in (30, 1, 400, 7)])
    hits = (await client.search("same", half_life=86_400 * 20, rerank=rerank)).hits
    assert [hit.id for hit in hits] == ["1", "7", "30", "400"] != [h.id for h in (await client.search("same")).hits]


VALUES = st.sampled_from([0, 1, 1.5, True, False, "1", "a", "b"])
TESTS = st.one_of(
    st.dictionaries(st.sampled_from(["$eq", "$ne"]), VALUES, min_size=1),
    st.dictionaries(st.sampled_from(["$gt", "$lte"]), st.sampled_from([1, "a"]), min_size=1),
    st.dictionaries(st.sampled_from(["$in", "$nin"]), st.lists(VALUES, max_size=2), min_size=1),
    st.fixed_dictionaries({"$exists": st.booleans()}),
)
CLAUSES = st.dictionaries(st.sampled_from(["k", "m.n"]), TESTS, min_size=1)
METADATA = [{}, {"k": 1}, {"k": True}, {"k": ["a", 0]}, {"k": "1", "m": {"n": 1.5}}, {"k": None, "m": [{"n": "b"}]}]


async def test_one_documents_test_agrees_with_the_banks(client):
    await client.add([Document(str(index), "text", metadata=each) for index, each in enumerate(METADATA)])
    loop = asyncio.get_running_loop()

    @given(CLAUSES | st.fixed_dictionaries({"$or": st.lists(CLAUSES, min_size=1, max_size=2)}))
    def agrees(filter):
        listed = asyncio.run_coroutine_threadsafe(ids(client, filter=filter), loop).result()
        assert listed == [str(index) for index, each in enumerate(METADATA) if holds(parse_filter(filter), each)]

    await asyncio.to_thread(agrees)


async def test_a_confined_key_reads_and_changes_nothing_outside_its_filter(tmp_path, catalog):
    async def client_with(name, scope, filter=None):
        key = api.Key(name=name, grants=[{"bank": "*", "scope": scope}], filter=filter)
        return AsyncClient(
            cluster.address, api_key=(await cluster.gateway.create_key(api.CreateKeyRequest(key=key))).secret
        )

    async with (
        start_cluster(tmp_path, catalog=catalog) as cluster,
        await client_with("root", "SCOPE_ADMIN") as root,
        await client_with("ops", "SCOPE_WRITE", {"team": "ops"}) as ops,
        await client_with("ann", "SCOPE_WRITE", {"memory_of": ANN}) as ann,
    ):
        await root.add([Document("secret", "Secret.", metadata={"team": "dev"}), Document("bare", "Bare.")])
        await ops.add({"own": "Own."})
        assert (await root.get("own")).metadata == {"team": "ops"}
        assert await ids(ops) == ["own"] and await found(ops) == ["Own."]
        assert await found(ops, filter={"$or": [{"team": "dev"}, {"team": {"$exists": False}}]}) == []
        for answer in (await ops.ask("q", max_tokens=2), *await ops.batch(["q"], max_tokens=2)):
            assert {hit.number for layer in answer.rounds[0].selections for hit in layer.hits} == {2}
        for call in (ops.get("secret"), ops.delete("own", "secret"), ops.ask("q", select=[0])):
            with pytest.raises(NotFound):
                await call
        for document in (Document("secret", "Mine."), Document("new", "x", metadata={"team": "dev"})):
            with pytest.raises(PermissionDenied, match="outside the key's filter"):
                await ops.add([document])
        assert await ops.delete(filter={"team": {"$ne": "nobody"}}) == 1 and await ids(root) == ["secret", "bare"]

        await root.remember("Bob's.", user=BOB)
        await ann.remember("Ann's.")
        assert await found(ann) == ["Ann's."] and await found(ann, user=BOB) == [] and await ann.forget(BOB) == 0
        for call in (ann.remember("Forged.", user=BOB), ann.ask("q", user=BOB, remember=True)):
            with pytest.raises(PermissionDenied):
                await call
        with pytest.raises(InvalidArgument, match="can't have admin"):
            await client_with("wide", "SCOPE_ADMIN", {"team": "ops"})


async def test_rest_and_the_command_have_it_all(cluster, tmp_path):
    def command(*arguments):
        return asyncio.to_thread(msa_json, *arguments, "--server", cluster.address, "--bank", "all")

    async with serving_http(cluster.gateway) as server, http_client(server) as http:
        turns = ["A note.", {"role": "user", "content": "Said.", "time": "2021-01-01T00:00:00Z"}]
        kept = await http.post("/v1/banks/all/memories", json={"turns": turns, "user": ANN, "ttl": 999})
        await command("remember", "Another.", "--user", "42", "--ttl", "1d")
        await command("add", write(tmp_path / "a.txt", "A file."), "--ttl", "999", "--metadata", "n=1")
        assert (await http.get("/v1/banks/all/documents/a.txt")).json()["expires"]
        assert [each["id"] for each in await command("ls", "--match", "A.TXT")] == ["a.txt"]
        [result] = await command("search", "q", "--user", ANN, "--half-life", "30d")
        assert {hit["id"] for hit in result["hits"]} == {*kept.json()["ids"], "a.txt"}
        assert await command("forget", "42") == await command("rm", "--filter", "n=1") == [{"deleted": 1}]
        assert (await http.delete("/v1/banks/all/memories", params={"user": ANN})).json() == {"deleted": 2}
        assert (await http.delete("/v1/banks/all/documents", params={"filter": "{}"})).status_code == 400
    assert "MSA_FILTER is set" in (await asyncio.to_thread(msa, "rm", check=False, MSA_FILTER="n=1")).stderr
