"""Files, vector stores and responses, as a program written for OpenAI's file search uses them."""

import json
import time

import openai
import pytest

from msa_core.proto import api
from msa_server.gateway.catalog import records
from msa_server.http.openai import files
from tests.support import tiny
from tests.support.cluster import eventually, listed, start_cluster
from tests.support.files import pdf
from tests.support.web import openai_client, serving_http

QUESTION = tiny.CASES[0]["question"]
RING = {"type": "function", "name": "ring", "parameters": {"type": "object", "properties": {}}, "strict": True}


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("stores"), grpc=False) as started:
        yield started


@pytest.fixture
async def sdk(cluster):
    async with serving_http(cluster.gateway) as server, openai_client(server) as client:
        yield client


@pytest.fixture
async def store(sdk):
    made = await sdk.vector_stores.create(name="Bridges", metadata={"team": "ops"})
    texts = [(f"{number}.txt", tiny.CORPUS[number].encode()) for number in (24, 25, 26, 27)]
    batch = await sdk.vector_stores.file_batches.upload_and_poll(made.id, files=texts, max_concurrency=1)
    assert (valid(batch).status, batch.file_counts.completed) == ("completed", 4)
    assert (
        len([each async for each in sdk.vector_stores.file_batches.list_files(batch.id, vector_store_id=made.id)]) == 4
    )
    return made.id


def valid(reply):
    type(reply).model_validate(reply.to_dict())
    return reply


def searching(*stores, **options):
    return {"model": "default", "tools": [{"type": "file_search", "vector_store_ids": stores, **options}]}


async def test_a_file_comes_back_as_it_went(sdk, monkeypatch):
    monkeypatch.setattr(files, "_PART_BYTES", 100)
    data = bytes(range(256))
    file = valid(await sdk.files.create(file=("a.bin", data), purpose="user_data"))
    assert (file.bytes, file.filename, (await sdk.files.content(file.id)).content) == (256, "a.bin", data)
    assert [each.id async for each in sdk.files.list(purpose="user_data", limit=1)] == [file.id]
    assert (await sdk.files.delete(file.id)).deleted
    with pytest.raises(openai.NotFoundError):
        await sdk.files.retrieve(file.id)


async def test_a_store_is_a_bank_whose_files_are_searched_by_their_attributes(sdk, store, cluster):
    entries = sdk.vector_stores.files

    async def names(**options):
        return [valid(hit).filename async for hit in sdk.vector_stores.search(store, query=QUESTION, **options)]

    report = await entries.upload_and_poll(
        vector_store_id=store, file=("r.pdf", pdf("Nine.")), attributes={"year": 2020}
    )
    recent = {"type": "or", "filters": [{"type": "gte", "key": "year", "value": 2021}]}
    assert valid(report).status == "completed" and len(await names(max_num_results=2)) == 2
    assert await names(filters=recent) == []
    await entries.update(report.id, vector_store_id=store, attributes={"year": 2024})
    assert await names(filters=recent) == ["r.pdf"]
    assert [part.text.strip() async for part in entries.content(report.id, vector_store_id=store)] == ["Nine."]

    broken = await entries.upload_and_poll(vector_store_id=store, file=("b.pdf", b"%PDF-1.4 no"))
    assert (valid(broken).status, broken.last_error.code) == ("failed", "invalid_file")
    described = valid(await sdk.vector_stores.update(store, name="Other"))
    assert (described.name, described.metadata, described.file_counts.failed) == ("Other", {"team": "ops"}, 1)
    assert len([each async for each in entries.list(store, limit=2)]) == described.file_counts.total == 6

    await sdk.files.delete(report.id)
    async for entry in entries.list(store, limit=2, filter="completed"):
        await entries.delete(entry.id, vector_store_id=store)
    assert await names() == [] and not await listed(cluster.api, store)
    assert store in [each.id async for each in sdk.vector_stores.list()]
    await sdk.vector_stores.delete(store)
    assert not await cluster.gateway.catalog.read(records.every, records.Kind.STORE_FILE, store)
    with pytest.raises(openai.NotFoundError, match="no vector store"):
        await sdk.responses.create(**searching(store), input=QUESTION)


async def test_a_response_cites_its_files_streamed_or_not(smol, tmp_path):
    async with (
        start_cluster(tmp_path, smol, grpc=False, one_engine=True) as adapted,
        serving_http(adapted.gateway) as server,
        openai_client(server) as sdk,
    ):
        file = await sdk.files.create(file=("tarn.txt", tiny.CORPUS[26].encode()), purpose="assistants")
        empty, full = await sdk.vector_stores.create(), await sdk.vector_stores.create(file_ids=[file.id])
        asked = searching(empty.id, full.id, max_num_results=1) | {"input": QUESTION, "max_output_tokens": 4}
        asked["extra_body"] = {"top_logprobs": 1}
        response = valid(await sdk.responses.create(**asked, include=["file_search_call.results"]))
        async with sdk.responses.stream(**asked) as stream:
            events = [valid(event) async for event in stream]
        stored = valid(await sdk.responses.retrieve(response.id))

    search, message = response.output
    assert (search.queries, [(each.file_id, each.text) for each in search.results]) == (
        [QUESTION],
        [(file.id, tiny.CORPUS[26])],
    )
    [cited] = message.content[0].annotations
    assert (cited.type, cited.file_id, cited.filename) == ("file_citation", file.id, "tarn.txt")
    assert response.output_text and response.usage.output_tokens == len(message.content[0].logprobs)
    assert stored.output_text == response.output_text and stored.output[0].results is None
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == response.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        events[-1].response.output[1].content[0].annotations == [cited]
        and events[-1].response.status == response.status
    )


async def test_a_response_goes_on_from_an_earlier_one_and_from_a_functions_result(sdk):
    brief = {"model": "default", "max_output_tokens": 60}
    first = valid(await sdk.responses.create(**brief, input="Ring. " * 30, tools=[RING], tool_choice="required"))
    [call] = first.output
    assert (call.type, call.name, json.loads(call.arguments), first.status) == (
        "function_call",
        "ring",
        {},
        "completed",
    )
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": "It rang."}]
    second = await sdk.responses.create(**brief, input=result, previous_response_id=first.id)
    by_hand = [{"role": "user", "content": "Ring. " * 30}, call.to_dict(), *result]
    unkept = await sdk.responses.create(**brief, input=by_hand, store=False)
    assert (second.usage.input_tokens, second.output_text) == (unkept.usage.input_tokens, unkept.output_text)
    assert [item.type async for item in sdk.responses.input_items.list(second.id)] == ["function_call_output"]

    await sdk.responses.delete(first.id)
    for gone in (first.id, second.id, unkept.id):
        with pytest.raises(openai.NotFoundError):
            await sdk.responses.create(**brief, input="And?", previous_response_id=gone)
    for given, name in (({"background": True}, "background"), ({"tools": [{"type": "web_search"}]}, "web_search")):
        with pytest.raises(openai.BadRequestError, match=name):
            await sdk.responses.create(**brief, input="q", **given)


async def test_files_and_stores_expire(sdk, cluster, monkeypatch):
    after = {"anchor": "created_at", "seconds": 3600}
    file = await sdk.files.create(file=("a.txt", b"a"), purpose="assistants", expires_after=after)
    store = await sdk.vector_stores.create(expires_after={"anchor": "last_active_at", "days": 1}, file_ids=[file.id])
    assert (file.expires_at - time.time(), store.expires_at - time.time()) == pytest.approx((3600, 86_400), abs=60)
    monkeypatch.setattr(records, "time", type("Later", (), {"time": lambda: time.time() + 2 * 86_400}))

    async def are_gone():
        names = [bank.name for bank in (await cluster.api.list_banks(api.ListBanksRequest())).banks]
        return store.id not in names and not await cluster.gateway.catalog.read(records.part, file.id, 0)

    await eventually(are_gone)


async def test_files_and_responses_are_their_keys_own_and_count_towards_its_limits(tmp_path, catalog):
    async def key(name, scope, **limits):
        key = {"name": name, "grants": [{"bank": "*", "scope": scope}], **limits}
        return (await cluster.gateway.create_key(api.CreateKeyRequest(key=key))).secret

    async with start_cluster(tmp_path, grpc=False, catalog=catalog) as cluster, serving_http(cluster.gateway) as server:
        secrets = [await key("root", "SCOPE_ADMIN"), await key("small", "SCOPE_WRITE", storage_quota=10)]
        secrets.append(await key("slow", "SCOPE_WRITE", rate=0.01))
        root, small, slow = (openai_client(server, api_key=secret) for secret in secrets)
        async with root, small, slow:
            file = await small.files.create(file=("a.txt", b"123456"), purpose="assistants")
            response = await small.responses.create(model="default", input="q\0", max_output_tokens=1)
            for call in (root.files.content(file.id), root.responses.retrieve(response.id), root.files.retrieve("\0")):
                with pytest.raises(openai.NotFoundError):
                    await call
            with pytest.raises(openai.RateLimitError, match="storage quota"):
                await small.files.create(file=("b.txt", b"123456"), purpose="assistants")
            await slow.vector_stores.create()
            with pytest.raises(openai.RateLimitError, match="limited"):
                await slow.files.list()
