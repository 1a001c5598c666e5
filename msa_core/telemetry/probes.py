"""A plain HTTP port for Prometheus and for Kubernetes' probes, which can't do mutual TLS.

It answers on the event loop, so a process whose loop is stuck fails its probes.
"""

import contextlib
import socket
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Protocol

from aiohttp import web

from msa_core.telemetry.node_metrics import CONTENT_TYPE

_SHUTDOWN_SECONDS = 1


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

    async def live(_: web.Request) -> web.Response:
        return _verdict(await probed.is_live())

    async def ready(_: web.Request) -> web.Response:
        return _verdict(await probed.is_ready())

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=await probed.metrics(), headers={"Content-Type": CONTENT_TYPE})

    app = web.Application()
    app.add_routes([web.get("/live", live), web.get("/ready", ready), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


def _verdict(passes: bool) -> web.Response:
    return web.Response(text="yes\n") if passes else web.Response(text="no\n", status=HTTPStatus.SERVICE_UNAVAILABLE)
