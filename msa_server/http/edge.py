"""What every request goes through: who may ask, how much they may send, and how it ends."""

import asyncio
import contextlib
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from msa_core.errors import DeadlineExceeded, MsaError, reported
from msa_core.rpc import handling
from msa_core.rpc.services import MESSAGE_BYTES
from msa_core.runtime.fairness import CALLER
from msa_core.runtime.tasks import running
from msa_core.runtime.waits import Waits
from msa_core.telemetry import tracing
from msa_server import limits
from msa_server.gateway.access.guard import stalled_upload
from msa_server.gateway.access.keyring import Keyring
from msa_server.http.events import event
from msa_server.http.failures import TooLarge, failure_of, refusal
from msa_server.http.origins import require_own_name, require_same_origin

_CALLS = ("/v1/", "/tokenize", "/detokenize", "/mcp")
_ROUTE_WORDS = {
    *("", "v1", "chat", "completions", "models", "tokenize", "detokenize"),
    *("status", "usage", "banks", "ask", "search", "document", "documents", "files", "memories"),
    *(
        "mcp",
        "caller",
        "messages",
        "count_tokens",
        "embeddings",
        "rerank",
        "responses",
        "vector_stores",
        "file_batches",
    ),
}
_UPLOADS = re.compile(r"/v1(/banks/[^/]+)?/files")
_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]


class Edge:
    def __init__(
        self, app: ASGIApp, keyring: Keyring, hosts: Collection[str], requests: Waits, upload_seconds: float
    ) -> None:
        self._upload_seconds = upload_seconds
        self._app = app
        self._keyring = keyring
        self._hosts = hosts
        self._requests = requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(scope, receive, send, self._upload_seconds)
        # A client opens a connection for each request that it has under way, so only its host tells it from others.
        CALLER.set(f"http:{(scope.get('client') or [''])[0]}")
        tracing.keep_request_id(exchange.headers.get(tracing.REQUEST_ID_HEADER, ""))
        is_call, name = scope["path"].startswith(_CALLS), f"{scope['method']} {_route_of(scope['path'])}"
        parents = tracing.parents_of([exchange.headers.get(tracing.HEADER, "")]) if is_call else ()
        with contextlib.suppress(MsaError), tracing.span(name, parents, begins=is_call):
            try:
                if is_call or scope["path"] == "/metrics":
                    self._admit(exchange.headers)
                async with self._requests.waiting():
                    await exchange.run(self._app)
            except Exception as error:
                failure = reported(error, "an HTTP request")
                await exchange.fail(failure)
                raise failure from None

    def _admit(self, headers: Headers) -> None:
        """Before any of the body is read. The page and /health hold nothing of anybody's, and need none of this."""
        require_same_origin(headers)
        secret = handling.bearer_of(headers.get("authorization", "")) or headers.get("x-api-key", "")
        handling.BEARER.set(secret)
        if self._keyring.identify(secret) is None:
            require_own_name(headers, self._hosts)


def _route_of(path: str) -> str:
    """Without names and ids, which mustn't reach a trace."""
    return "/".join(part if part in _ROUTE_WORDS else "*" for part in path.split("/")[:5])


class _Exchange:
    """One request and its response. It reads ahead of the route, to hear at once if the caller leaves."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, upload_seconds: float) -> None:
        self._upload_seconds = upload_seconds
        self.headers = Headers(scope=scope)
        self._scope, self._receive, self._send = scope, receive, send
        self._body: asyncio.Queue[Message] = asyncio.Queue(1)
        self._started = self._finished = False

    async def run(self, app: ASGIApp) -> None:
        async def route() -> None:
            await app(self._scope, self._body.get, self._write)

        async with running(self._read()) as reading, running(route()) as routing:
            await asyncio.wait([reading, routing], return_when=asyncio.FIRST_COMPLETED)
            # A finished response reads as a disconnection too.
            await (routing if routing.done() or self._finished else reading)

    async def fail(self, error: MsaError) -> None:
        if not self._started:
            await refusal(error)(self._scope, self._receive, self._write)
        elif not self._finished and not isinstance(error, _Stalled):
            # Only event streams fail after their start. One that just ended would pass for complete.
            await self._write({"type": "http.response.body", "body": event(failure_of(error), "error")})

    async def _read(self) -> None:
        """Returns when the caller has gone."""
        is_upload = _UPLOADS.fullmatch(self._scope["path"]) and self._scope["method"] == "POST"
        limit = limits.UPLOAD_BYTES if is_upload else MESSAGE_BYTES
        declared, size = int(self.headers.get("content-length", 0)), 0
        has_more = True
        while max(declared, size) <= limit:
            try:
                async with asyncio.timeout(self._upload_seconds if has_more else None):
                    message = await self._receive()
            except TimeoutError:
                raise stalled_upload(self._upload_seconds) from None
            if message["type"] == "http.disconnect":
                return
            has_more = message.get("more_body", False)
            size += len(message.get("body", b""))
            if size <= limit:
                await self._body.put(message)
        raise TooLarge(f"the request's body is too large: the limit is {limit} bytes")

    async def _write(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._started, message = True, {**message, "headers": [*message["headers"], *_HEADERS]}
            if request_id := tracing.request_id():
                message["headers"].append((tracing.REQUEST_ID_HEADER.encode(), request_id.encode()))
        else:
            self._finished = not message.get("more_body")
        try:
            async with asyncio.timeout(handling.STALLED_READER_SECONDS):
                await self._send(message)
        except TimeoutError:
            raise _Stalled from None


class _Stalled(DeadlineExceeded):
    """The caller reads nothing, so it can't be told."""
