"""Runs the HTTP app on a socket, beside the gRPC server."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Collection, Iterator

import uvicorn

from msa_core.rpc.server import MAX_CALLS
from msa_core.rpc.tls import Tls
from msa_core.runtime.waits import Waits
from msa_server.gateway.app import Gateway
from msa_server.http.app import build_app

# For requests that have been given up to say so.
_FAREWELL_SECONDS = 1
# Longer than the usual proxies and clients keep an idle connection, so that we don't close one as they reuse it.
_IDLE_SECONDS = 75


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process's signals are its launcher's.


class HttpServer:
    def __init__(
        self, gateway: Gateway, listener: socket.socket, tls: Tls | None = None, hosts: Collection[str] = ()
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http{'s' * bool(tls)}://{f'[{host}]' if ':' in host else host}:{port}"
        # asyncio doesn't set this on a socket that it is handed, and a token could then wait 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._listener = listener
        self._requests = Waits()
        config = uvicorn.Config(
            build_app(gateway, hosts, self._requests),
            log_config=None,
            access_log=False,  # Paths hold documents' ids.
            lifespan="off",
            ws="none",
            limit_concurrency=MAX_CALLS,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        config.load()
        config.ssl = tls.for_https() if tls else None
        self._server = _Uvicorn(config)
        self._task: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        self._task = asyncio.create_task(self._server.serve([self._listener]))
        try:
            yield
        finally:
            await self.drain(0)

    async def drain(self, seconds: float) -> None:
        """Takes no more requests. Those that haven't ended in time end with an error."""
        assert self._task
        self._server.should_exit = True
        await asyncio.wait([self._task], timeout=seconds)
        self._requests.give_up("the gateway is stopping")
        await asyncio.wait([self._task], timeout=_FAREWELL_SECONDS)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await self._task
