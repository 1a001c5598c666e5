"""Opens the gateway that a command talks to."""

import contextlib
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from msa_core.errors import InvalidArgument
from msa_server.cli import loading
from msa_server.cli.options.shared import Target
from msa_server.client.reindexing import reindex_outdated
from msa_server.gateway.settings import GatewaySettings
from msa_server.launcher.layout import Layout
from msa_server.progress import watching
from msa_server.services import DEFAULT_ADDRESS, Api
from msa_server.terminal import say


@contextlib.asynccontextmanager
async def open_target(target: Target, other_models: bool = False, attempts: int = 3) -> AsyncIterator[Api]:
    """The server, or else an embedded cluster with its corpus loaded."""
    local = target.local
    if target.server:
        if local.corpus:
            raise InvalidArgument("--corpus runs the model here; to load a server, use `msa add PATH --server …`")
        async with target.credentials.connect(target.server, attempts) as remote:
            yield remote
        return

    from msa_server.launcher.local import local_cluster  # Slow to import, and a client needs none of it.

    with _interruptible():
        corpus = loading.open_corpora([local.corpus], local.files.reading())[0] if local.corpus else None
        checkpoint, data = local.open(local.node.device)
    settings = GatewaySettings(
        local.catalog_in(data), other_models=other_models or local.reindexes, encoders=local.bank.encoders
    )
    async with local_cluster(checkpoint, data, settings, local.node.settings(), Layout()) as gateway:
        if local.reindexes:
            await reindex_outdated(gateway, target.bank, local.bank.settings(), say)
        async with watching(gateway, target.bank):
            await gateway.await_shards(target.bank)
        if corpus:
            await loading.preload(gateway, corpus, local.bank)
        yield gateway


def or_default_server(target: Target) -> Target:
    """With nothing to run here, the server on this machine's default port."""
    local = target.local
    if target.server or local.model.model or local.data or local.corpus or local.catalog:
        return target
    return replace(target, server=DEFAULT_ADDRESS)


def require_server(target: Target, background: bool) -> None:
    if background and not target.server:
        raise InvalidArgument("--background leaves the work to a server, so it needs --server")


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """asyncio defers Ctrl-C to the next await, and a download has none."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
