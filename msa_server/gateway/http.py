"""The gateway's HTTP port, for probes that don't speak gRPC."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse

from msa_server.gateway.service import Gateway


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process's signals are its launcher's.


@contextlib.asynccontextmanager
async def serving_http(gateway: Gateway, listener: socket.socket) -> AsyncIterator[None]:
    # The documentation pages would load scripts from other hosts.
    app = FastAPI(title="msa-server", docs_url=None, redoc_url=None)

    @app.get("/health")
    async def health() -> JSONResponse:
        """200 once every role serves and the corpus given at start-up is in, else 503."""
        return JSONResponse({"ready": gateway.ready}, status_code=200 if gateway.ready else 503)

    server = _Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task
