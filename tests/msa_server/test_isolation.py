"""What one caller does reaches no other: through caches, streams, paths or the nodes' ports."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx
import pytest
import torch

from msa_core.distributed.meeting import LOOPBACK, Meeting
from msa_core.errors import InvalidArgument, Unauthenticated, Unavailable
from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.runtime.tasks import stream_of
from msa_server.client.connection import connect
from msa_server.launcher.rank import file_store
from tests.support import tiny
from tests.support.cluster import ask, generate, listed, put, search, start_cluster, stats
from tests.support.command import daemon
from tests.support.web import http_client, serving_http

ROLES = ("prefill", "decode")
SECRET = "Between ourselves, and not to be repeated to anybody at all, the offer is 7 crowns for the lot. Who built it?"


async def new_key(client, name):
    key = api.Key(name=name, grants=[{"bank": "*", "scope": api.SCOPE_ADMIN}])
    return (await client.create_key(api.CreateKeyRequest(key=key))).secret


async def batch(client, **fields):
    request = api.BatchAskRequest(requests=[api.AskRequest(question=SECRET, stopping={"max_tokens": 1}, **fields)])
    return [response async for response in client.batch_ask(request)]


CALLS = {
    "ask": lambda client, **salt: ask(client, SECRET, stopping={"max_tokens": 1}, **salt),
    "batch": batch,
    "search": lambda client, **salt: search(client, SECRET, **salt),
    "generate": lambda client, **salt: generate(client, text=SECRET, stopping={"max_tokens": 1}, **salt),
}


@pytest.mark.parametrize("kind", ["native", "adapted"])
async def test_no_cached_prompt_is_shared_between_keys_or_salts(kind, tmp_path):
    async def hits(call, client, **salt):
        before = await stats(client)
        await call(client, **salt)
        after = await stats(client)
        return sum(getattr(after, r).prefix_cache_hits - getattr(before, r).prefix_cache_hits for r in ROLES)

    model = tiny.checkpoint() if kind == "native" else tiny.ordinary(tmp_path / "model")
    async with (
        start_cluster(tmp_path, model, corpus=[SECRET, *tiny.CORPUS[:3]]) as cluster,
        connect(cluster.address, await new_key(cluster.api, "ann")) as ann,
        connect(cluster.address, await new_key(ann, "bob")) as bob,
    ):
        for name, call in CALLS.items():
            await ann.reset_cache(api.ResetCacheRequest())
            cold = await hits(call, ann)
            assert await hits(call, bob) == await hits(call, ann, cache_salt="x") == cold, name
            assert await hits(call, bob, cache_salt="x") == cold, name
            if kind == "native" or name != "search":  # An adapted router's pass is never cached.
                assert await hits(call, ann) == await hits(call, ann, cache_salt="x") > cold, name


async def test_a_cached_system_prompt_serves_each_key(tmp_path):
    async with (
        start_cluster(tmp_path, corpus=tiny.CORPUS[:3], gateway={"system_prompts": (SECRET,)}) as cluster,
        connect(cluster.address, await new_key(cluster.api, "ann")) as ann,
    ):
        await cluster.gateway.models.current.warmer.warm()
        assert (await ask(ann, "Who?", system=SECRET, stopping={"max_tokens": 1})).usage.cached_tokens


async def test_chats_take_a_cache_salt(http):
    async def cached(salt):
        body = {"prompt": SECRET, "max_tokens": 1, "cache_salt": salt}
        return (await http.post("/v1/completions", json=body)).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [bool(await cached(salt)) for salt in "aba"] == [False, False, True]


@pytest.mark.parametrize(
    "later", [{"bank": "other"}, {"bank": "default"}, {"dry_run": True}, {"settings": {"cosine": True}}]
)
async def test_a_later_message_that_changes_the_call_is_refused(loaded, later):
    def messages(**head):
        first = api.PutDocumentsRequest(bank="streamed", documents=[{"id": "first", "text": "One."}])
        return stream_of([first, api.PutDocumentsRequest(documents=[{"id": "later", "text": "Two."}], **head)])

    with pytest.raises(InvalidArgument, match=f"another `{next(iter(later))}`"):
        await loaded.api.put_documents(messages(**later))
    assert list(await listed(loaded.api, "streamed")) == ["first"]
    assert (await loaded.api.put_documents(messages(bank="streamed", settings={}))).added == 1
    await loaded.api.delete_bank(api.DeleteBankRequest(name="streamed"))


async def test_a_later_piece_of_a_snapshot_cant_name_another_bank(loaded):
    pieces = [api.RestoreBankRequest(name="one"), api.RestoreBankRequest(name="two", data=b"MSA")]
    with pytest.raises(InvalidArgument, match="another `name`"):
        await loaded.api.restore_bank(stream_of(pieces))


@pytest.mark.parametrize("id", ["..", ".", "../..", "a/../..", "../../odd", "a\n", "a?b=c", "a#b", "%2e%2e", "/"])
async def test_no_id_reaches_another_route_or_document(stocked, id):
    await put(stocked.api, {id: "Odd.", "a": "Plain."}, "odd")
    async with serving_http(stocked.gateway) as web, http_client(web, follow_redirects=True) as http:
        assert (await http.get("/v1/banks/odd/document", params={"id": id})).json()["text"] == "Odd."
        # With its slashes as they are, or escaped. Browsers and curl resolve `..` to the last of these.
        for path in (f"documents/{quote(id)}", f"documents/{quote(id, safe='')}", ""):
            await http.delete(f"/v1/banks/odd/{path}")
            assert "a" in await listed(stocked.api, "odd")
        await http.delete("/v1/banks/odd/documents", params={"id": id})
        assert await listed(stocked.api, "odd") == {"a": "Plain."}
        assert (await http.delete("/v1/banks/odd%2Fdocuments%2Fa")).status_code == 400
        assert (await http.delete("/v1/banks/odd")).status_code == 204


async def test_a_bank_that_a_documents_path_leads_to_is_deleted_with_force(loaded, http):
    await put(loaded.api, {"..": "Odd."}, "forced")
    assert [(await http.delete(f"/v1/banks/forced{query}")).status_code for query in ("", "?force=true")] == [409, 204]


async def test_a_listing_is_filtered_page_by_page(stocked):
    await put(stocked.api, {n: (f"Text {n}.", {"odd": bool(n % 2)}) for n in range(7)}, "listed")
    await put(stocked.api, {0: ("Text 0.", {"odd": True}), 1: ("Other.", {"odd": False})}, "listed")
    request = api.ListDocumentsRequest(bank="listed", filter={"odd": True}, limit=2)
    [first] = [page async for page in stocked.api.list_documents(request)]
    request.after = first.cursor
    [second] = [page async for page in stocked.api.list_documents(request)]
    assert [([d.id for d in page.documents], page.last) for page in (first, second)] == [
        (["3", "5"], False),
        (["0"], True),
    ]
    await stocked.api.delete_bank(api.DeleteBankRequest(name="listed"))


async def test_rest_filters_a_listing_and_refuses_every_parameter_that_it_doesnt_know(loaded, http):
    await put(loaded.api, {"a": ("One.", {"n": 1}), "b": ("Two.", {"n": 2})}, "strict")
    documents = "/v1/banks/strict/documents"
    assert [d["id"] for d in (await http.get(documents, params={"filter": '{"n": 2}'})).json()["documents"]] == ["b"]
    for query in ("filter=", "filter=n=2", "filter={}&filter={}", f"filter={json.dumps({'n': {'$is': 2}})}"):
        assert (await http.get(f"{documents}?{query}")).status_code == 400, query
    for path, methods in (await http.get("/openapi.json")).json()["paths"].items():
        for method in methods if path.startswith(("/v1/banks", "/v1/status")) else ():
            response = await http.request(method, path.format(bank="strict", id="a"), params={"filtre": "x"})
            assert (response.status_code, response.json()["error"]["param"]) == (400, "filtre"), path
    upload = await http.post("/v1/banks/strict/files", files={"file": ("c.txt", "Three.")}, data={"metdata": "{}"})
    body = await http.post(documents, json={"documents": [{"id": "c", "text": "Three.", "metdata": {}}]})
    assert upload.status_code == body.status_code == 400 and list(await listed(loaded.api, "strict")) == ["a", "b"]
    await http.delete("/v1/banks/strict")


async def test_the_nodes_that_serve_starts_answer_only_their_cluster_and_a_chat_waits_for_its_bank(tmp_path):
    flags = ("--data", tmp_path, "--memory=1", "--corpus", tiny.CORPUS_FILE, "--bank=notes", "--http", "--http-port=0")
    with daemon(tmp_path / "log", "serve", "--model", tiny.MODEL, *flags) as server:
        url, case = server.wait_for(r"page is at (\S+)")[1], tiny.CASES[0]
        body = {"messages": [{"role": "user", "content": case["question"]}]}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=60).json()
        assert reply["citations"] and not reply["notices"]

        async with connect(server.address) as client:
            _, *nodes = (await client.status(api.StatusRequest())).nodes
        for secret in ("", "a guess"):
            async with contextlib.aclosing(Peers(secret=secret)) as peers:
                for each in nodes:
                    with pytest.raises(Unauthenticated):
                        await peers.node(each.address).info(node.InfoRequest())
                with pytest.raises(Unauthenticated):
                    await anext(peers.memory(nodes[-1].address).export(node.ExportRequest()))


def test_a_rank_that_doesnt_have_the_meetings_secret_is_refused(tmp_path):
    with ThreadPoolExecutor(2) as threads:
        stores = [file_store(str(tmp_path / "meeting")) for _ in range(2)]
        ranks = Meeting(stores[0], 0, 2, LOOPBACK, "ours"), Meeting(stores[1], 1, 2, LOOPBACK, "a guess")
        _, second = [threads.submit(rank.connect, "node", range(2), torch.device("cpu"), 2) for rank in ranks]
        with pytest.raises(Unavailable, match="in the place of rank 0"):
            second.result()
