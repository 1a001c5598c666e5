"""A cluster in the caller's process."""

import asyncio
import contextlib
import logging
import os
import warnings
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from msa_core.checkpoint import Checkpoint
from msa_core.proto import api
from msa_core.settings import NodeSettings
from msa_server.client import sourcing
from msa_server.client.reindexing import reindex_outdated
from msa_server.client.uploading import warn_of
from msa_server.files.corpus import Corpus, examples, require_documents
from msa_server.gateway.app import Gateway
from msa_server.gateway.catalog.bank_settings import DEFAULT_ENCODERS
from msa_server.gateway.settings import GatewaySettings
from msa_server.launcher.data_folder import default_data
from msa_server.launcher.defaults import default_model, stored_model
from msa_server.launcher.layout import Layout, catalog_file
from msa_server.launcher.local import local_cluster
from msa_server.progress import open_checkpoint, watching
from msa_server.services import Api

log = logging.getLogger(__name__)


@dataclass
class _Running:
    stack: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    gateway: Gateway | None = None
    clients: int = 0


# A data folder can be open only once, and a notebook's cell that is run again must still work.
_running: dict[object, _Running] = {}


@dataclass(frozen=True)
class Embedding:
    corpus: Path | None
    data: Path | None
    model: str
    revision: str | None
    device: str
    dtype: str

    @contextlib.asynccontextmanager
    async def open(self, bank: str) -> AsyncIterator[Api]:
        corpora = [Corpus(self.corpus)] if self.corpus else []
        await asyncio.to_thread(require_documents, corpora)
        checkpoint, data = await asyncio.to_thread(self._find)
        reindexes = bool(self.corpus and not self.data)
        async with _shared(checkpoint, data, NodeSettings(device=self.device, dtype=self.dtype), reindexes) as gateway:
            if reindexes:
                await reindex_outdated(gateway, bank, api.BankSettings(), log.warning)
            async with watching(gateway, bank):
                await gateway.await_shards(bank)
                for corpus in corpora:
                    _report(await sourcing.follow(gateway, api.PutDocumentsRequest(bank=bank), corpus), corpus)
            yield gateway

    def _find(self) -> tuple[Checkpoint, Path]:
        named = open_checkpoint(self.model, self.revision) if self.model else None
        data = self.data or default_data(named, self.corpus)
        if named:
            return named, data
        return open_checkpoint(stored_model(catalog_file(data)) or default_model(self.device), self.revision), data


def _named_encoders() -> dict[str, str]:
    """For new banks, by the variables that the command reads too."""
    return {setting: name for setting in DEFAULT_ENCODERS if (name := os.environ.get(f"MSA_{setting.upper()}"))}


def _report(loaded: sourcing.Loaded, corpus: Corpus) -> None:
    warn_of(loaded.added([corpus]))
    if loaded.deleted:
        log.warning("%d deleted, gone from %s: %s", len(loaded.deleted), corpus.path, examples(loaded.deleted))
    if loaded.withheld:
        warnings.warn(f"{loaded.withheld}; they stay in the bank", stacklevel=2)


@contextlib.asynccontextmanager
async def _shared(
    checkpoint: Checkpoint, data: Path, settings: NodeSettings, reindexes: bool
) -> AsyncIterator[Gateway]:
    key = (asyncio.get_running_loop(), checkpoint.folder.resolve(), data.resolve(), settings)
    running = _running.setdefault(key, _Running())
    running.clients += 1
    try:
        async with running.changing:
            gateway_settings = GatewaySettings(catalog_file(data), other_models=reindexes, encoders=_named_encoders())
            running.gateway = running.gateway or await running.stack.enter_async_context(
                local_cluster(checkpoint, data, gateway_settings, settings, Layout())
            )
        yield running.gateway
    finally:
        running.clients -= 1
        if not running.clients:
            del _running[key]
            await running.stack.aclose()
