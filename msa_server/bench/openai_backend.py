"""Load on any server with OpenAI's API. Writes need our REST API."""

import contextlib
import json
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp

from msa_core.errors import InvalidArgument, NotFound, describe, quoted
from msa_server.bench.outcome import Failed, Outcome, now

# A chunk with citations can be long.
_LINE_BYTES = 32 << 20


@contextlib.asynccontextmanager
async def http_session(key: str, authority: Path | None) -> AsyncIterator[aiohttp.ClientSession]:
    connector = aiohttp.TCPConnector(limit=0, ssl=ssl.create_default_context(cafile=authority) if authority else True)
    headers = {"authorization": f"Bearer {key}"} if key else None
    unlimited = aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=unlimited, read_bufsize=_LINE_BYTES
    ) as session:
        yield session


class OpenAiBackend:
    def __init__(self, session: aiohttp.ClientSession, url: str, chat: bool, bank: str, body: dict[str, Any]) -> None:
        """`body` goes into every request."""
        if urlsplit(url).scheme not in ("http", "https"):
            raise InvalidArgument(f"--base-url takes a URL such as http://127.0.0.1:8000, not {quoted(url)}")
        self.name = "openai-chat" if chat else "openai"
        self._session = session
        self._url = url.rstrip("/").removesuffix("/v1")
        self._chat = chat
        self._documents = f"v1/banks/{quote(bank, safe='')}/documents"
        self._body = {"stream": True, "stream_options": {"include_usage": True}} | body

    async def model(self) -> str:
        """The one that was named, or else the server's first."""
        if "model" not in self._body:
            async with self._request("GET", "v1/models") as response:
                if not (models := (await response.json(content_type=None))["data"]):
                    raise NotFound("the server lists no model; name one with --model")
                self._body["model"] = models[0]["id"]
        return str(self._body["model"])

    async def count_tokens(self, text: str) -> int:
        """By vLLM's /tokenize. llama.cpp's takes the text as `content`."""
        for field in ("prompt", "content"):
            body = {"model": self._body["model"], field: text} | (
                {"add_special_tokens": False} if field == "prompt" else {}
            )
            async with self._request("POST", "tokenize", json=body) as response:
                if tokens := (await response.json(content_type=None))["tokens"]:
                    return len(tokens)
        raise Failed("MALFORMED", "/tokenize gave no tokens")

    async def ask(self, outcome: Outcome) -> None:
        text, finished = outcome.work.text, False
        prompt = {"messages": [{"role": "user", "content": text}]} if self._chat else {"prompt": text}
        body = {**prompt, "max_tokens": outcome.work.max_tokens, **self._body}
        path = "v1/chat/completions" if self._chat else "v1/completions"
        async with self._request("POST", path, json=body) as response:
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    finished |= _note(json.loads(data), outcome)
        if not finished:
            raise Failed("INCOMPLETE", "the stream ended without a finish reason")
        outcome.is_counted = bool(outcome.input_tokens)
        outcome.output_tokens = outcome.output_tokens if outcome.is_counted else len(outcome.arrivals)

    async def write(self, id: str, text: str) -> None:
        async with self._request("POST", self._documents, json={"documents": [{"id": id, "text": text}]}) as response:
            await response.read()

    async def delete(self, id: str) -> None:
        async with self._request("DELETE", self._documents, params={"id": id}) as response:
            await response.read()

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str, **content: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, f"{self._url}/{path}", **content) as response:
                if response.status >= 300:
                    raise Failed(str(response.status), (await response.text(errors="replace"))[:300])
                yield response
        except aiohttp.ClientError as error:
            raise Failed("CONNECTION", describe(error)) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Failed("MALFORMED", f"the reply isn't as OpenAI's: {describe(error)}") from None


def _note(chunk: dict[str, Any], outcome: Outcome) -> bool:
    """True if it has a finish reason."""
    if chunk.get("error"):
        raise Failed("STREAM_ERROR", json.dumps(chunk["error"])[:300])
    if usage := chunk.get("usage"):
        outcome.input_tokens, outcome.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
    choice = (chunk.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    if choice.get("text") or any(delta.get(kind) for kind in ("content", "reasoning", "reasoning_content")):
        outcome.arrivals.append(now())
        if usage and len(outcome.arrivals) == 1:
            outcome.first_tokens = outcome.output_tokens
    return bool(choice.get("finish_reason"))
