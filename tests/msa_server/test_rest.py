"""The REST API, and what guards the HTTP port."""

import gzip
import pickle
import re
import socket
import ssl

import httpx
import pytest

from msa_core.proto import api
from msa_core.rpc.tls import Tls, TlsFiles
from msa_server import limits
from tests.support import tiny
from tests.support.certificates import issue
from tests.support.cluster import eventually, listed, put, search, start_cluster
from tests.support.files import pdf
from tests.support.web import events_of, http_client, serving_http

QUESTION = tiny.CASES[0]["question"]


def message_of(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


async def test_search_and_ask_give_what_grpc_gives(http, loaded):
    found = (await http.post("/v1/banks/default/search", json={"question": QUESTION, "limit": 3})).json()
    expected = await search(loaded.api, QUESTION, limit=3)
    assert [(hit["id"], hit["text"]) for hit in found["hits"]] == [(hit.id, hit.text) for hit in expected]

    answer = (await http.post("/v1/banks/default/ask", json={"question": QUESTION})).json()
    *events, last = events_of(await http.post("/v1/banks/default/ask", json={"question": QUESTION, "stream": True}))
    assert answer["transcript"] == last[1]["transcript"] == tiny.CASES[0]["transcript"] and last[0] == "answer"
    assert "".join(data["text"] for name, data in events if name == "text") == answer["text"] == "Orla Venn"
    assert [data for name, data in events if name == "citation"] == answer["citations"]


async def test_banks_and_documents_are_made_read_paged_and_deleted(http):
    bank = (await http.post("/v1/banks", json={"name": "rest", "settings": {"passage_tokens": 64}})).json()
    assert bank["settings"]["passage_tokens"] == 64 and bank in (await http.get("/v1/banks")).json()["banks"]
    ids = ["a/b.md", "ü ?#%2F", "..", "line\nbreak", "last"]
    documents = [{"id": id, "text": f"text {n}", "title": "", "metadata": {"n": n}} for n, id in enumerate(ids)]
    assert (await http.post("/v1/banks/rest/documents", json={"documents": documents})).json()["added"] == 5
    for path, document in zip(("a/b.md", "%C3%BC%20%3F%23%252F", "%2E%2E"), documents, strict=False):
        assert (await http.get(f"/v1/banks/rest/documents/{path}")).json().items() >= document.items()

    for limit in (1, 2, 5, 6):
        pages = [{"next": 0, "documents": []}]
        while (after := pages[-1]["next"]) is not None:
            pages.append((await http.get("/v1/banks/rest/documents", params={"limit": limit, "after": after})).json())
        found = [{key: each[key] for key in documents[0]} for page in pages for each in page["documents"]]
        assert found == documents and len(pages) - 1 == -(-5 // limit)
    hits = (await http.post("/v1/banks/rest/search", json={"question": "q", "filter": {"n": {"$gt": 3}}})).json()[
        "hits"
    ]
    assert [hit["id"] for hit in hits] == ["last"]

    assert (await http.delete("/v1/banks/rest/documents/a/b.md")).json() == {"deleted": 1}
    assert "'id' is required" in message_of(await http.delete("/v1/banks/rest/documents"), 400)
    assert (await http.delete("/v1/banks/rest/documents", params={"id": ids[1:4]})).json() == {"deleted": 3}
    assert (await http.get("/v1/banks/rest")).json()["documents"] == 1
    assert (await http.delete("/v1/banks/rest")).status_code == 204
    assert "rest" in message_of(await http.get("/v1/banks/rest"), 404)


async def test_uploads_are_read_as_files_are_and_a_bad_one_spoils_nothing(http, loaded):
    files = {
        "../../etc/notes.md": b"climbing",
        "report.pdf": pdf("first page", "second page"),
        "rows.csv.gz": gzip.compress("body;year\nünë;2020\ntwo;2021\n".encode("utf-16")),
        "empty.txt": b"",
        "broken.docx": b"PK\x03\x04",
        "list.pkl": pickle.dumps(["text"]),
    }
    form = {"metadata": '{"team": "ops"}', "text_column": "body", "metadata_column": "year"}
    parts = [("file", item) for item in (*files.items(), ("report.pdf", pdf("again")))]
    outcome = (await http.post("/v1/banks/uploads/files", files=parts, data=form)).json()
    assert (outcome["added"], outcome["skipped"]) == (4, ["empty.txt"])
    for problem, named in zip(outcome["problems"], ("broken.docx", "list.pkl", "appears twice"), strict=True):
        assert named in problem
    assert list(await listed(loaded.api, "uploads")) == [*list(files)[:2], "rows.csv.gz#0", "rows.csv.gz#1"]
    [hit] = await search(loaded.api, "q", bank="uploads", filter={"team": "ops", "year": 2020})
    assert hit.text == "ünë"

    again = await http.post("/v1/banks/uploads/files?wait=false", files={"file": ("report.pdf", pdf("new"))})
    assert again.json()["replaced"] == 1
    assert "a.exe" in message_of(
        await http.post("/v1/banks/never/files", files={"file": ("a.exe", b"MZ" + bytes(range(256)))}), 400
    )
    assert (await http.get("/v1/banks/never")).status_code == 404


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("banks/default/search", b"{", 400, "isn't JSON"),
        ("banks/default/search", b"[]", 400, "JSON object"),
        ("banks/default/search", b"[" * 100_000, 400, "body"),
        ("banks/default/search", b"{}", 400, "'question' is required"),
        ("banks/default/search", b'{"question": "\\ud800"}', 400, "surrogate"),
        ("banks/default/search", b'{"question": "q", "limt": 1}', 400, "'limt' isn't supported"),
        ("banks/default/search", b'{"question": "q", "limit": 5000}', 400, "between 1 and 1024"),
        ("banks/default/ask", b'{"question": "q", "history": [{"role": "x"}]}', 400, "history.0.role"),
        ("banks/default/ask", b'{"question": "q", "seed": -1}', 400, "out of range"),
        ("banks/default/ask", b'{"question": " ", "stream": true}', 400, "empty"),
        ("banks/nowhere/ask", b'{"question": "q", "stream": true}', 404, "nowhere"),
        ("banks/a%20b/documents", b'{"documents": []}', 400, "can't name a bank"),
        ("banks/bad/documents", b'{"documents": [{"id": "a"}]}', 400, "documents.0.text"),
        ("banks/bad/documents", b'{"documents": [{"id": "a", "text": "b", "titel": "c"}]}', 400, "titel"),
        ("banks/bad/files", b"{}", 400, "'file' is required"),
        ("banks", b'{"name": "default", "settings": {"passage_tokens": 7}}', 409, "passage_tokens"),
        ("banks", b'{"name": "bad", "settings": {"bank": 7}}', 400, "settings.bank"),
        ("moderations", b"{}", 404, "/v1/moderations"),
        ("status", b"{}", 405, "POST"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_request_names_its_fault(http, path, body, status, named):
    response = await http.post(f"/v1/{path}", content=body, headers={"content-type": "application/json"})
    assert named in message_of(response, status)


async def test_a_body_beyond_the_limit_is_refused_whether_or_not_it_is_declared(http, monkeypatch):
    async def trickle():
        for _ in range(20):
            yield b" " * 100

    monkeypatch.setattr("msa_server.http.edge.MESSAGE_BYTES", 1000)
    monkeypatch.setattr(limits, "UPLOAD_BYTES", 5000)
    for content in (b" " * 1001, trickle()):
        assert "limit is 1000" in message_of(await http.post("/v1/banks/default/search", content=content), 413)
    assert "limit is 5000" in message_of(await http.post("/v1/banks/big/files", files={"file": b"x" * 5001}), 413)


async def test_an_unexpected_error_is_a_500_and_is_logged_without_its_text(http, monkeypatch, caplog):
    async def fail(*_):
        raise KeyError("a " + "secret")

    monkeypatch.setattr("msa_server.gateway.answering.native.Native.search", fail)
    assert "KeyError" in message_of(await http.post("/v1/banks/default/search", json={"question": "q"}), 500)
    assert "KeyError" in caplog.text and "a secret" not in caplog.text


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"origin": "http://elsewhere.example"}, False),
        ({"origin": "null"}, False),
        ({"origin": "http://127.0.0.1:1"}, False),
        ({"sec-fetch-site": "cross-site"}, False),
        ({"sec-fetch-site": "same-site"}, False),
        ({"host": "rebound.example", "origin": "http://rebound.example", "sec-fetch-site": "same-origin"}, False),
        ({"host": "127.0.0.1.rebound.example"}, False),
        ({"host": "box:8000", "origin": "http://box:8000"}, True),
        ({"host": "[::1]:8000", "sec-fetch-site": "none"}, True),
        ({"host": "Named.example:8000"}, True),
    ],
)
async def test_other_sites_are_kept_out(loaded, headers, allowed):
    async with serving_http(loaded.gateway, hosts=["named.example"]) as server, http_client(server) as http:
        response = await http.get("/v1/banks/default/documents", headers=headers)
        assert response.status_code == (200 if allowed else 403)
        assert not any(name.startswith("access-control") for name in response.headers)
        assert (await http.get("/health", headers=headers)).json() == {"ready": True}


async def test_every_route_needs_a_key_with_its_scope_and_shares_grpcs_rate(tmp_path, smol):
    async def key(name, scope, bank, rate=0):
        request = api.CreateKeyRequest(key={"name": name, "grants": [{"bank": bank, "scope": scope}], "rate": rate})
        return {"authorization": f"Bearer {(await cluster.gateway.create_key(request)).secret}"}

    async with (
        start_cluster(tmp_path, grpc=False, gateway={"encoders": tiny.WITH_RERANKER}) as cluster,
        serving_http(cluster.gateway) as server,
        http_client(server) as http,
    ):
        await put(cluster.api, {"a": "text"})
        admin, reader = await key("root", api.SCOPE_ADMIN, "*"), await key("reader", api.SCOPE_READ, "default")
        stranger, slow = await key("other", api.SCOPE_ADMIN, "other"), await key("slow", api.SCOPE_READ, "*", 0.01)
        chat = {"messages": [{"role": "user", "content": "q"}], "max_tokens": 1}
        # With the scope that each needs on the default bank, if any. A key has none of its "own" things yet.
        calls = {
            "post /v1/chat/completions": ("read", {"json": chat}),
            "post /v1/completions": ("read", {"json": {"prompt": "q", "memory": True}}),
            "get /v1/models": ("", {}),
            "get /v1/models/{model}": ("", {}),
            "post /tokenize": ("", {"json": {"prompt": "q"}}),
            "post /detokenize": ("", {"json": {"tokens": [5]}}),
            "post /v1/messages": ("read", {"json": chat}),
            "post /v1/messages/count_tokens": ("", {"json": chat}),
            "post /v1/embeddings": ("", {"json": {"input": "q"}}),
            "post /v1/rerank": ("", {"json": {"query": "q", "documents": ["a"]}}),
            "post /v1/responses": ("read", {"json": {"input": "q", "max_output_tokens": 1}}),
            "get /v1/responses/{id}": ("own", {}),
            "get /v1/responses/{id}/input_items": ("own", {}),
            "delete /v1/responses/{id}": ("own", {}),
            "post /v1/files": ("any write", {"files": {"file": ("b.txt", b"b")}}),
            "get /v1/files": ("", {}),
            "get /v1/files/{id}": ("own", {}),
            "get /v1/files/{id}/content": ("own", {}),
            "delete /v1/files/{id}": ("any write", {}),
            "post /v1/vector_stores": ("write", {"json": {}}),
            "get /v1/vector_stores": ("", {}),
            "get /v1/vector_stores/{store}": ("read", {}),
            "post /v1/vector_stores/{store}": ("write", {"json": {}}),
            "delete /v1/vector_stores/{store}": ("admin", {}),
            "post /v1/vector_stores/{store}/search": ("read", {"json": {"query": "q"}}),
            "post /v1/vector_stores/{store}/files": ("write", {"json": {"file_id": "a"}}),
            "get /v1/vector_stores/{store}/files": ("read", {}),
            "get /v1/vector_stores/{store}/files/{id}": ("read", {}),
            "get /v1/vector_stores/{store}/files/{id}/content": ("read", {}),
            "post /v1/vector_stores/{store}/files/{id}": ("write", {"json": {}}),
            "delete /v1/vector_stores/{store}/files/{id}": ("write", {}),
            "post /v1/vector_stores/{store}/file_batches": ("write", {"json": {}}),
            "get /v1/vector_stores/{store}/file_batches/{id}": ("read", {}),
            "get /v1/vector_stores/{store}/file_batches/{id}/files": ("read", {}),
            "post /v1/vector_stores/{store}/file_batches/{id}/cancel": ("write", {}),
            "post /v1/banks/{bank}/memories": ("write", {"json": {"turns": ["a"]}}),
            "delete /v1/banks/{bank}/memories": ("write", {"params": {"user": "a"}}),
            "get /v1/caller": ("", {}),
            "get /v1/usage": ("", {}),
            "get /v1/status": ("", {}),
            "get /v1/banks": ("", {}),
            "post /v1/banks": ("write", {"json": {"name": "default"}}),
            "get /v1/banks/{bank}": ("read", {}),
            "delete /v1/banks/{bank}": ("admin", {}),
            "post /v1/banks/{bank}/search": ("read", {"json": {"question": "q"}}),
            "post /v1/banks/{bank}/ask": ("read", {"json": {"question": "q", "max_tokens": 1, "stream": True}}),
            "post /v1/banks/{bank}/files": ("write", {"files": {"file": ("b.txt", b"b")}}),
            "post /v1/banks/{bank}/documents": ("write", {"json": {"documents": []}}),
            "get /v1/banks/{bank}/documents": ("read", {}),
            "get /v1/banks/{bank}/document": ("read", {"params": {"id": "a"}}),
            "delete /v1/banks/{bank}/documents": ("write", {"params": {"id": "a"}}),
            "get /v1/banks/{bank}/documents/{id}": ("read", {}),
            "delete /v1/banks/{bank}/documents/{id}": ("write", {}),
        }
        paths = (await http.get("/openapi.json")).json()["paths"]
        assert {f"{method} {path}" for path in paths for method in paths[path]} == {
            *calls,
            "get /health",
            "get /metrics",
            "get /version",
        }
        assert [(await http.get("/metrics", headers=who)).status_code for who in ({}, reader, admin)] == [401, 403, 200]
        for call, (scope, content) in calls.items():
            method, path = call.format(bank="default", store="default", id="a", model="default").split()
            callers = ({}, {"authorization": "Bearer wrong"}, stranger, reader)
            statuses = [(await http.request(method, path, headers=who, **content)).status_code for who in callers]
            allowed = 404 if scope == "own" or ("{id}" in call and "banks" not in call) else 200
            strangers = allowed if scope in ("", "own", "any write") else 403
            assert statuses == [401, 401, strangers, allowed if scope in ("", "own", "read") else 403], call
        remembering = chat | {"memory": {"user": "a", "remember": True}}
        assert (await http.post("/v1/chat/completions", json=remembering, headers=reader)).status_code == 403
        by_header = {"x-api-key": reader["authorization"].split()[1]}
        assert (await http.post("/v1/messages", json=chat, headers=by_header)).status_code == 200

        nodes = [len((await http.get("/v1/status", headers=who)).json()["nodes"]) for who in (admin, reader, slow)]
        assert nodes == [4, 0, 0]
        limited = await http.get("/v1/status", headers=slow | {"host": "any.example"})
        assert "limited to 0.01" in message_of(limited, 429) and int(limited.headers["retry-after"]) > 60


async def test_https_follows_a_rotation(loaded, tmp_path):
    async def reaches(trust):
        try:
            async with http_client(server, verify=trust) as http:
                return (await http.get("/health")).is_success
        except httpx.ConnectError:
            return False

    files = issue(tmp_path)
    old = ssl.create_default_context(cafile=files.authority)
    async with serving_http(loaded.gateway, tls=Tls(TlsFiles(files.certificate, files.key))) as server:
        assert server.url.startswith("https:") and await reaches(old)
        new = ssl.create_default_context(cafile=issue(tmp_path).authority)
        await eventually(lambda: reaches(new))
        assert not await reaches(old)


async def test_openapi_describes_bodies_and_errors_and_refers_only_to_what_it_defines(http):
    response = await http.get("/openapi.json")
    schemas = response.json()["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/([\w-]+)", response.text)) == schemas.keys()
    assert {"question", "filter", "history"} <= schemas["AskBody"]["properties"].keys()
    assert "Failure" in schemas and "HTTPValidationError" not in schemas


async def test_small_writes_are_sent_at_once(web, http):
    await http.get("/health")
    sockets = [connection.transport.get_extra_info("socket") for connection in web._server.server_state.connections]
    assert sockets and all(own.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) for own in sockets)
