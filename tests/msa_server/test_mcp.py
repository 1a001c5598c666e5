"""The MCP server, through the official client."""

import contextlib
import os

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from msa_core.proto import api
from tests.support import tiny
from tests.support.cluster import put, start_cluster
from tests.support.command import COMMAND
from tests.support.web import http_client, serving_http


@contextlib.asynccontextmanager
async def over_http(url, secret="", **options):
    async with (
        httpx2.AsyncClient(headers={"authorization": f"Bearer {secret}"} if secret else {}, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


async def call(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    return result.content[0].text if result.is_error else result.structured_content


async def remembers_and_forgets(client):
    assert {"search", "ask", "remember", "forget"} <= {tool.name for tool in (await client.list_tools()).tools}
    memory = await call(client, "remember", text="The key is under the mat.")
    hits = (await call(client, "search", query="key", limit=99))["hits"]
    assert [(hit["text"], bool(hit["time"])) for hit in hits if hit["id"] == memory["id"]] == [
        ("The key is under the mat.", True)
    ]
    assert await call(client, "read", id=memory["id"], offset=21) == {"text": "mat.", "next_offset": None}
    assert await call(client, "forget", id=memory["id"]) == memory
    assert "has no document" in await call(client, "forget", id=memory["id"])
    answer = await call(client, "ask", question=tiny.CASES[0]["question"])
    assert (answer["answer"], [cited["id"] for cited in answer["citations"]]) == ("Orla Venn", ["26"])
    assert "the question is empty" in await call(client, "ask", question=" ")


async def test_on_standard_input_and_output_with_a_model_of_its_own(tmp_path):
    flags = ["mcp", "--model", str(tiny.MODEL), "--data", str(tmp_path), "--corpus", str(tiny.ROOT / "corpus.json")]
    server = StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], *flags], env=dict(os.environ))
    async with Client(server) as client:
        await remembers_and_forgets(client)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_over_http_under_the_gateways_keys(tmp_path, mode):
    async def key(name, scope, bank="default", filter=None):
        key = api.Key(name=name, grants=[{"bank": bank, "scope": scope}], filter=filter)
        return (await cluster.gateway.create_key(api.CreateKeyRequest(key=key))).secret

    async with start_cluster(tmp_path, grpc=False) as cluster, serving_http(cluster.gateway) as server:
        await put(cluster.api, dict(enumerate(tiny.CORPUS)))
        url = f"{server.url}/mcp"
        root, reader = await key("root", "SCOPE_ADMIN", "*"), await key("reader", "SCOPE_READ")
        confined = await key("ann", "SCOPE_WRITE", filter={"memory_of": "ann"})
        async with http_client(server) as http:
            assert (await http.post("/mcp", json={})).status_code == 401
            foreign = {"authorization": f"Bearer {root}", "origin": "http://other.example"}
            assert (await http.post("/mcp", json={}, headers=foreign)).status_code == 403
        async with over_http(url, root, mode=mode) as client:
            await remembers_and_forgets(client)
        async with over_http(url, reader, mode=mode) as client, over_http(f"{url}?bank=b", reader, mode=mode) as other:
            assert len((await call(client, "search", query="q"))["hits"]) == 5
            assert "lacks the write scope" in await call(client, "remember", text="x")
            assert "lacks the write scope" in await call(client, "forget", id="26")
            assert "lacks the read scope" in await call(other, "search", query="q")
        async with over_http(url, confined, mode=mode) as ann, over_http(f"{url}?user=bob", root, mode=mode) as bob:
            memory = await call(ann, "remember", text="Mine.")
            assert [hit["id"] for hit in (await call(ann, "search", query="q"))["hits"]] == [memory["id"]]
            for tool in ("read", "forget"):
                assert "has no document" in await call(bob, tool, id=memory["id"])
