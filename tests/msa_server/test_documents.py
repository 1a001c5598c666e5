import pytest
import torch

from msa_core.errors import InvalidArgument, Mismatch, NotFound
from msa_core.proto import api
from msa_core.runtime.tasks import stream_of
from msa_server.client.uploading import put_requests
from msa_server.gateway.answering.question import Question
from prefill_node.encoding import ingest
from tests.support import tiny
from tests.support.cluster import ask, bank_status, delete, eventually, hold, put, search, start_cluster
from tests.support.steps import open_strategy

CASE = tiny.CASES[12]


async def found(client, bank=""):
    return {hit.number: hit.id for hit in await search(client, "anything", bank=bank, limit=1000)}


async def test_a_replacement_gets_new_numbers_and_a_deletion_is_final(stocked, encoded):
    async def idle():
        return not any(each.pending_passages for each in (await client.list_banks(api.ListBanksRequest())).banks)

    client, bank = stocked.api, "changing"
    await eventually(idle)  # Other tests share the cluster.
    encoded.clear()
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


async def test_a_deleted_passage_is_neither_injected_nor_cited_though_the_model_names_it(stocked):
    await put(stocked.api, tiny.CORPUS, "forgetful")
    await stocked.api.delete_documents(api.DeleteDocumentsRequest(bank="forgetful", ids=["7"]))
    # Document 31 mentions "[7]", and this question's usual citation is 7.
    answer = await ask(stocked.api, tiny.CASES[2]["question"], bank="forgetful", stopping={"max_tokens": 80})
    assert 7 not in [citation.number for citation in answer.citations] and tiny.CORPUS[7] not in answer.transcript


async def test_a_request_reads_one_version_while_the_bank_changes(stocked):
    await put(stocked.api, {"long": tiny.CORPUS[22]}, "versions", passage_tokens=16)
    strategy = await open_strategy(stocked.gateway, "versions")
    old = set(await found(stocked.api, "versions"))
    await put(stocked.api, {"long": tiny.CORPUS[39]}, "versions")
    hits = (await strategy.search(Question("anything"), 100)).hits
    assert {hit.number for hit in hits} == old == set(await strategy.view.passages(range(100)))
    assert len(old) > 2 and not old & set(await found(stocked.api, "versions"))


async def test_long_documents_are_split_in_order_and_spread_evenly(tmp_path, catalog):
    async with start_cluster(tmp_path, catalog=catalog, shards=3) as cluster:
        await put(cluster.api, {"first": "short", "long": " ".join(tiny.CORPUS), "last": "short"}, passage_tokens=32)
        hits = sorted(await search(cluster.api, "anything", limit=1000), key=lambda hit: hit.number)
        assert [hit.number for hit in hits] == list(range(len(hits))) and len(hits) > 20
        assert "".join(hit.text for hit in hits if hit.id == "long") == " ".join(tiny.CORPUS)
        assert all(" ".join(tiny.CORPUS)[h.span.start : h.span.end] == h.text for h in hits if h.id == "long")
        chunks = [n.chunks for n in (await cluster.api.status(api.StatusRequest())).nodes if n.role == "memory"]
        assert max(chunks) - min(chunks) <= 6


async def test_any_id_and_text_come_back_as_they_were_put(stocked):
    texts = {"../../etc": "'; DROP TABLE documents; --", "雾\n\0": "e\u0301 \0 \r\n", "%_": ""}
    texts["".join(chr(0x20000 + i * 7919 % 40000) for i in range(512))] = "The longest id, which doesn't compress."
    texts |= {f"many-{i}": "x" for i in range(1100)}
    await put(stocked.api, texts, "odd")
    pages = [page async for page in stocked.api.list_documents(api.ListDocumentsRequest(bank="odd"))]
    assert len(pages) > 1 and [(d.id, d.text) for page in pages for d in page.documents] == list(texts.items())


async def test_a_made_up_id_from_another_source_is_reported_and_kept(stocked):
    async def add(text, source, derived=True):
        document = api.Document(id="0", text=text, source=source, derived_id=derived)
        return await stocked.api.put_documents(stream_of(put_requests("sources", [document])))

    await add("first", "a.json")
    assert (await add("second", "b.json")).conflicts == [api.Conflict(id="0", held_by="a.json")]
    assert (await add("third", "a.json")).replaced == (await add("fourth", "b.json", derived=False)).replaced == 1


@pytest.mark.parametrize(
    ("texts", "fields", "error", "cause"),
    [
        ({"": "text"}, {}, InvalidArgument, "no id"),
        ({"x" * 2000: "text"}, {}, InvalidArgument, "limit is 1024"),
        ({"雾" * 1000: "text"}, {}, InvalidArgument, "3000 bytes"),
        (["a"], {"bank": "a/b"}, InvalidArgument, "can't name a bank"),
        (["a"], {"passage_tokens": 7}, Mismatch, "passage_tokens = 2048"),
        (["a"], {"bank": "new", "encoder": "none"}, InvalidArgument, "native"),
        (["z " * 40_000], {"bank": "whole", "passage_tokens": 0}, InvalidArgument, "limit is 32768"),
        # The server refuses at the first of many messages, while the client is still sending.
        (["y" * 5000] * 3000, {"bank": "a/b"}, InvalidArgument, "can't name a bank"),
    ],
)
async def test_a_bad_write_names_its_fault(stocked, texts, fields, error, cause):
    with pytest.raises(error, match=cause):
        await put(stocked.api, texts, **fields)


async def test_questions_are_answered_from_what_is_in_while_the_rest_loads(tmp_path, catalog, monkeypatch):
    async with start_cluster(tmp_path, catalog=catalog, corpus=tiny.CORPUS, grpc=False) as cluster:
        began, gate = hold(monkeypatch, cluster.prefill[0], "encode")
        await put(cluster.api, {"x": "later", "y": "later still"}, background=True)
        answer = await ask(cluster.api, CASE["question"])
        assert answer.transcript == CASE["transcript"]
        assert answer.notices == ["the bank 'default' is still loading: 2 passages can't be found yet"]
        await began.wait()
        status = await bank_status(cluster.api)
        assert (status.pending_passages, status.progress.stage) == (2, "encoding")
        gate.set()
        await put(cluster.api, {})
        assert not (await ask(cluster.api, CASE["question"])).notices


async def test_a_passage_that_cannot_be_encoded_is_skipped_and_can_be_put_again(stocked, monkeypatch):
    encode, texts = ingest.encode, ["fine", "bad " * 100, "fine too"]

    def failing(model, router, passages, *rest):
        if max(map(len, passages)) > 100:
            raise InvalidArgument("its states overflow this precision")
        return encode(model, router, passages, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(ingest, "encode", failing)
        await put(stocked.api, texts, "failing")
    assert (await bank_status(stocked.api, "failing")).failed_passages == 1
    assert await found(stocked.api, "failing") == {0: "0", 2: "2"}
    await put(stocked.api, texts, "failing")
    assert await found(stocked.api, "failing") == {0: "0", 2: "2", 3: "1"}


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
async def test_a_lack_of_memory_loses_no_passage(error, tmp_path, monkeypatch):
    encode, failures = ingest.encode, []

    def failing(model, router, passages, *rest):
        if len(failures) < 5 and max(map(len, passages)) > 100:
            failures.append(len(passages))
            raise error
        return encode(model, router, passages, *rest)

    monkeypatch.setattr(ingest, "encode", failing)
    async with start_cluster(tmp_path, grpc=False, corpus=["fine", "long " * 60, "fine too"]) as cluster:
        assert 1 in failures and not (await bank_status(cluster.api)).failed_passages
        assert await found(cluster.api, "") == {0: "0", 1: "1", 2: "2"}


async def test_a_saved_bank_refuses_another_model(tmp_path, catalog):
    async with start_cluster(tmp_path, catalog=catalog, corpus=["a"], grpc=False):
        pass
    with pytest.raises(Mismatch, match=r"doesn't match the bank 'default'.*config.*msa reindex"):
        async with start_cluster(tmp_path, tiny.variant(tmp_path / "model", rope_theta=1e4), catalog=catalog):
            pass


async def test_the_last_of_an_id_in_one_message_wins(stocked):
    documents = [api.Document(id="a", text=text) for text in ("one", "two", "two", "three")]
    outcome = await stocked.api.put_documents(stream_of(put_requests("repeats", documents)))
    assert (outcome.added, outcome.replaced, outcome.unchanged) == (1, 2, 1)
    assert await found(stocked.api, "repeats") == {2: "a"}
    assert (await bank_status(stocked.api, "repeats")).documents == 1


@pytest.mark.parametrize("change", ["delete", "replace"])
async def test_a_passage_is_gone_at_the_very_version_that_removes_it(stocked, change):
    bank = f"gone-{change}"
    await put(stocked.api, ["First.", "Second."], bank)
    with (await open_strategy(stocked.gateway, bank)).view.pinned():  # So that it isn't purged.
        await (delete(stocked.api, "0", bank=bank) if change == "delete" else put(stocked.api, ["Other."], bank))
        view = (await open_strategy(stocked.gateway, bank)).view
        assert set(await view.passages([0, 1])) == {1}


async def test_a_listing_ends_with_its_last_page_whatever_is_written_meanwhile(stocked):
    await put(stocked.api, ["One.", "Two."], bank="listed")
    pages = stocked.gateway.list_documents(api.ListDocumentsRequest(bank="listed"))
    assert (await anext(pages)).last
    await put(stocked.api, ["Another."], bank="listed")
    assert not [page async for page in pages]
    await stocked.api.delete_bank(api.DeleteBankRequest(name="listed"))
