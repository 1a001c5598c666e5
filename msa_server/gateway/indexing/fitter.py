"""Fits an adapted bank's first router, on a sample of its passages."""

import asyncio
from collections.abc import Callable

from msa_core.proto import api
from msa_core.runtime.tasks import running
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.banks.presence import Presence
from msa_server.gateway.banks.routers import fitted_to
from msa_server.gateway.catalog import banks, log
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.indexing.samples import FIT_TOKENS, fit_request, tokens_of
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.text.model import ServedModel


class RouterFitter:
    def __init__(
        self, catalog: Database, nodes: Dispatcher, directory: BankDirectory, presence: Presence, model: ServedModel
    ) -> None:
        self._catalog = catalog
        self._nodes = nodes
        self._directory = directory
        self._presence = presence
        self._model = model

    async def claim(self, bank: Bank) -> bool:
        """False if the fit is another gateway's to do."""
        return self._directory.serves(bank) and await self._presence.claim(bank)

    async def fit(self, bank: Bank, on_progress: Callable[[api.Progress], None]) -> None:
        async with running(self._presence.keep_claim(bank)):
            sample = await self._catalog.read(log.sample, bank, FIT_TOKENS)
            request = await asyncio.to_thread(fit_request, bank, sample, self._model.templates)
            total = tokens_of(request)

            def report(done: int) -> None:
                on_progress(api.Progress(stage="adapting", done_tokens=done, total_tokens=total))

            report(0)
            data = await self._nodes.fit_router(request, report)
            await self._catalog.write(banks.set_router, bank, fitted_to(bank, data))
