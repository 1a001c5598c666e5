import asyncio
import shutil
import sqlite3

import pytest

from msa_core.errors import InvalidArgument, Mismatch, NotFound
from msa_core.proto import api
from msa_core.tasks import stream_of
from msa_server.client import put_requests
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.ranking import rank
from msa_server.gateway.answering.view import View
from prefill_node import ingest
from tests.support import tiny
from tests.support.cluster import ask, eventually, put, search, start_cluster

CASE = tiny.CASES[12]


@pytest.fixture
def encoded(monkeypatch):
    """The length of every passage that is encoded from now on."""
    lengths, encode = [], ingest.encode
    monkeypatch.setattr(ingest, "encode", lambda *a: lengths.extend(map(len, a[2])) or encode(*a))
    return lengths


async def bank_status(client, name="default"):
    return next(bank for bank in (await client.status(api.StatusRequest())).banks if bank.name == name)


async def found(client, bank=""):
    return {hit.number: hit.id for hit in await search(client, "anything", bank=bank, limit=1000)}


async def test_a_replacement_gets_new_numbers_and_a_deletion_is_final(loaded, encoded):
    client, bank = loaded.api, "changing"
    assert (await put(client, {"a": "one", "b": "two"}, bank)).added == 2
    outcome = await put(client, {"a": "one", "b": "three", "c": "four"}, bank)
    assert (outcome.added, outcome.replaced, outcome.unchanged, len(encoded)) == (1, 1, 1, 4)
    assert await found(client, bank) == {0: "a", 2: "b", 3: "c"}

    with pytest.raises(NotFound, match="'zz'; nothing was deleted"):
        await client.delete_documents(api.DeleteDocumentsRequest(bank=bank, ids=["c", "zz"]))
    await client.delete_documents(api.DeleteDocumentsRequest(bank=bank, ids=["a", "a"]))
    assert await found(client, bank) == {2: "b", 3: "c"}
    got = await client.get_document(api.GetDocumentRequest(bank=bank, id="b"))
    assert (got.document.text, got.numbers) == ("three", [2])
    with pytest.raises(NotFound, match="no document 'a'"):
        await client.get_document(api.GetDocumentRequest(bank=bank, id="a"))


async def test_a_deleted_passage_is_neither_injected_nor_cited_though_the_model_names_it(loaded):
    await put(loaded.api, tiny.CORPUS, "forgetful")
    await loaded.api.delete_documents(api.DeleteDocumentsRequest(bank="forgetful", ids=["7"]))
    # Document 31 mentions "[7]", and this question's usual citation is 7.
    answer = await ask(loaded.api, tiny.CASES[2]["question"], bank="forgetful", stopping={"max_tokens": 80})
    assert 7 not in [citation.number for citation in answer.citations] and tiny.CORPUS[7] not in answer.transcript


async def test_a_request_reads_one_version_while_the_bank_changes(loaded):
    await put(loaded.api, {"long": tiny.CORPUS[22]}, "versions", passage_tokens=16)
    view = await View.open(loaded.gateway.context, "versions", api.Routing())
    old = set(await found(loaded.api, "versions"))
    await put(loaded.api, {"long": tiny.CORPUS[39]}, "versions")
    hits, _ = await rank(view, Question("anything"), 100)
    assert {hit.number for hit in hits} == old == set(await view.passages(range(100)))
    assert len(old) > 2 and not old & set(await found(loaded.api, "versions"))


async def test_long_documents_are_split_in_order_and_spread_evenly(tmp_path):
    async with start_cluster(tmp_path, shards=3) as cluster:
        await put(cluster.api, {"first": "short", "long": " ".join(tiny.CORPUS), "last": "short"}, passage_tokens=32)
        hits = sorted(await search(cluster.api, "anything", limit=1000), key=lambda hit: hit.number)
        assert [hit.number for hit in hits] == list(range(len(hits))) and len(hits) > 20
        assert "".join(hit.text for hit in hits if hit.id == "long") == " ".join(tiny.CORPUS)
        assert all(" ".join(tiny.CORPUS)[h.span.start : h.span.end] == h.text for h in hits if h.id == "long")
        chunks = [n.chunks for n in (await cluster.api.status(api.StatusRequest())).nodes if n.role == "memory"]
        assert max(chunks) - min(chunks) <= 6


async def test_any_id_and_text_come_back_as_they_were_put(loaded):
    texts = {"../../etc": "'; DROP TABLE documents; --", "雾\n\0": "e\u0301 \0 \r\n", "%_": ""}
    texts |= {f"many-{i}": "x" for i in range(1100)}
    await put(loaded.api, texts, "odd")
    pages = [page async for page in loaded.api.list_documents(api.ListDocumentsRequest(bank="odd"))]
    assert len(pages) > 1 and [(d.id, d.text) for page in pages for d in page.documents] == list(texts.items())


async def test_a_made_up_id_from_another_source_is_reported_and_kept(loaded):
    async def add(text, source, derived=True):
        document = api.Document(id="0", text=text, source=source, derived_id=derived)
        return await loaded.api.put_documents(stream_of(put_requests("sources", [document])))

    await add("first", "a.json")
    assert (await add("second", "b.json")).conflicts == [api.Conflict(id="0", held_by="a.json")]
    assert (await add("third", "a.json")).replaced == (await add("fourth", "b.json", derived=False)).replaced == 1


@pytest.mark.parametrize(
    ("texts", "fields", "error", "cause"),
    [
        ({"": "text"}, {}, InvalidArgument, "no id"),
        ({"x" * 2000: "text"}, {}, InvalidArgument, "limit is 1024"),
        (["a"], {"bank": "a/b"}, InvalidArgument, "can't name a bank"),
        (["a"], {"passage_tokens": 7}, Mismatch, "passage_tokens = 2048"),
        (["a"], {"bank": "new", "pooled_kv": False}, InvalidArgument, "native"),
        (["z " * 40_000], {"bank": "whole", "passage_tokens": 0}, InvalidArgument, "limit is 32768"),
        # The server refuses at the first of many messages, while the client is still sending.
        (["y" * 5000] * 3000, {"bank": "a/b"}, InvalidArgument, "can't name a bank"),
    ],
)
async def test_a_bad_write_names_its_fault(loaded, texts, fields, error, cause):
    with pytest.raises(error, match=cause):
        await put(loaded.api, texts, **fields)


async def test_questions_are_answered_from_what_is_in_while_the_rest_loads(tmp_path, monkeypatch):
    async with start_cluster(tmp_path, corpus=tiny.CORPUS, grpc=False) as cluster:
        gate, encode = asyncio.Event(), cluster.prefill[0].encode

        async def held(request):
            await gate.wait()
            return await encode(request)

        monkeypatch.setattr(cluster.prefill[0], "encode", held)
        await put(cluster.api, {"x": "later", "y": "later still"}, background=True)
        answer = await ask(cluster.api, CASE["question"])
        assert answer.transcript == CASE["transcript"]
        assert answer.notices == ["the bank 'default' is still loading: 2 passages can't be found yet"]
        status = await bank_status(cluster.api)
        assert (status.pending_passages, status.progress.stage) == (2, "encoding")
        gate.set()
        await put(cluster.api, {})
        assert not (await ask(cluster.api, CASE["question"])).notices


async def test_a_passage_that_cannot_be_encoded_is_skipped_and_can_be_put_again(loaded, monkeypatch):
    encode, texts = ingest.encode, ["fine", "bad " * 100, "fine too"]

    def failing(model, router, passages, cosine):
        if max(map(len, passages)) > 100:
            raise MemoryError
        return encode(model, router, passages, cosine)

    with monkeypatch.context() as patch:
        patch.setattr(ingest, "encode", failing)
        await put(loaded.api, texts, "failing")
    assert (await bank_status(loaded.api, "failing")).failed_passages == 1
    assert await found(loaded.api, "failing") == {0: "0", 2: "2"}
    await put(loaded.api, texts, "failing")
    assert await found(loaded.api, "failing") == {0: "0", 2: "2", 3: "1"}


async def test_a_restart_encodes_nothing_and_a_lost_replica_is_encoded_again(tmp_path, encoded):
    async def run(expected_encodings):
        encoded.clear()
        async with start_cluster(tmp_path, shards=2, replicas=2, corpus=tiny.CORPUS) as cluster:
            assert (await ask(cluster.api, CASE["question"])).transcript == CASE["transcript"]
            assert len(encoded) in expected_encodings
            chunks = [sum(shard.chunks for shard in memory._shards.values()) for memory in cluster.memory]
            assert chunks[:2] == chunks[2:]

    await run([40])
    await run([0])
    shutil.rmtree(tmp_path / "memory" / "replica-1" / "shard-0")
    await run(range(15, 25))


async def test_a_bank_grows_onto_new_shards_and_is_refused_fewer(tmp_path):
    async with start_cluster(tmp_path, corpus=tiny.CORPUS[:20]):
        pass
    async with start_cluster(tmp_path, shards=2) as cluster:
        assert len(await found(cluster.api)) == 20
        await put(cluster.api, tiny.CORPUS)
        assert (await ask(cluster.api, CASE["question"])).transcript == CASE["transcript"]
        await eventually(lambda: all(memory._shards for memory in cluster.memory))
    with pytest.raises(Mismatch, match="spread over 2 shards, and the cluster has 1"):
        async with start_cluster(tmp_path):
            pass


async def test_a_saved_bank_refuses_another_model_and_a_later_format(tmp_path):
    async with start_cluster(tmp_path, corpus=["a"], grpc=False):
        pass
    with pytest.raises(Mismatch, match=r"doesn't match the bank 'default'.*config"):
        async with start_cluster(tmp_path, tiny.variant(tmp_path / "model", rope_theta=1e4), grpc=False):
            pass
    catalog = sqlite3.connect(tmp_path / "catalog.sqlite", isolation_level=None)
    catalog.execute("UPDATE format_version SET version = 99")
    catalog.close()
    with pytest.raises(Mismatch, match="format 99"):
        async with start_cluster(tmp_path, grpc=False):
            pass
