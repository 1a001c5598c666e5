"""A plain HTTP port for Prometheus and for Kubernetes' probes, which can't do mutual TLS.

It answers on the event loop, so a process whose loop is stuck fails its probes.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Protocol

from msa_core.telemetry.node_metrics import CONTENT_TYPE

_REQUEST_SECONDS = 10
_REQUEST_BYTES = 16 << 10


class Probed(Protocol):
    async def is_live(self) -> bool:
        """False if only a restart will help."""
        ...

    async def is_ready(self) -> bool:
        """False if it should be sent no new work."""
        ...

    async def metrics(self) -> bytes: ...


@contextlib.asynccontextmanager
async def serving_probes(listener: socket.socket, probed: Probed) -> AsyncIterator[None]:
    """GET /live, /ready and /metrics."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                status, body = await _route(probed, await reader.readuntil(b"\r\n\r\n"))
                head = f"HTTP/1.1 {status} {status.phrase}\r\nContent-Type: {CONTENT_TYPE}\r\nConnection: close\r\n"
                writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
                await writer.drain()

    with contextlib.closing(await asyncio.start_server(answer, sock=listener, limit=_REQUEST_BYTES)):
        yield


async def _route(probed: Probed, request: bytes) -> tuple[HTTPStatus, bytes]:
    match request.replace(b"?", b" ").split()[:2]:
        case [b"GET", b"/metrics"]:
            return HTTPStatus.OK, await probed.metrics()
        case [b"GET", b"/live" | b"/ready" as path]:
            passes = await (probed.is_live() if path == b"/live" else probed.is_ready())
            return (HTTPStatus.OK, b"yes\n") if passes else (HTTPStatus.SERVICE_UNAVAILABLE, b"no\n")
    return HTTPStatus.NOT_FOUND, b"there are only GET /live, /ready and /metrics\n"
