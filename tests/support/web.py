"""A gateway's HTTP port, inside the test's process."""

import contextlib
import json

import httpx
import openai

from msa_core.rpc.server import listen
from msa_server.http.server import HttpServer


@contextlib.asynccontextmanager
async def serving_http(gateway, **options):
    with listen("127.0.0.1", 0) as listener:
        server = HttpServer(gateway, listener, **options)
        async with server.serving():
            yield server


def http_client(server, **options):
    return httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=60, **options)


def openai_client(server, **options):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", **{"api_key": "none", "max_retries": 0} | options)


def events_of(response):
    """As (name, data) pairs."""
    blocks = (dict(line.split(": ", 1) for line in block.split("\n")) for block in response.text.split("\n\n")[:-1])
    return [(block.get("event"), json.loads(block["data"])) for block in blocks]
