"""The public snapshot calls."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import Corrupt, InvalidArgument, Mismatch, MsaError
from msa_core.proto import api, snapshot
from msa_core.rpc.services import Stream
from msa_core.runtime.tasks import running
from msa_server.gateway.banks.directory import bank_name
from msa_server.gateway.banks.presence import Presence
from msa_server.gateway.catalog import banks, dumps
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.changing.models import ServedModels
from msa_server.gateway.serving import Serving
from msa_server.gateway.snapshots.framing import records_of
from msa_server.services import DEFAULT_BANK


class SnapshotCalls:
    def __init__(self, catalog: Database, models: ServedModels, presence: Presence) -> None:
        self._catalog = catalog
        self._models = models
        self._presence = presence

    async def snapshot_bank(self, request: api.SnapshotBankRequest) -> Stream[api.SnapshotBankResponse]:
        bank = await self._catalog.read(banks.get, request.name or DEFAULT_BANK)
        with self._models.held() as serving:
            async with contextlib.aclosing(serving.taker.take(bank)) as pieces:
                async for piece in pieces:
                    yield api.SnapshotBankResponse(data=piece)

    async def restore_bank(self, requests: AsyncIterator[api.RestoreBankRequest]) -> api.RestoreBankResponse:
        with self._models.held() as serving:
            return api.RestoreBankResponse(bank=await serving.statuses.of(await self._restore(serving, requests)))

    async def _restore(self, serving: Serving, requests: AsyncIterator[api.RestoreBankRequest]) -> Bank:
        first, catalog = await anext(requests, None), self._catalog
        if first is None:
            raise InvalidArgument("RestoreBank needs at least one message")

        async def pieces() -> AsyncIterator[bytes]:
            yield first.data
            async for request in requests:
                yield request.data

        async with contextlib.aclosing(records_of(pieces())) as records:
            header = (await anext(records)).header
            bank = await self._begin(serving, header, first)
            try:
                async with running(self._presence.keep_claim(bank)):
                    await serving.restorer.restore(
                        bank, records, with_states=not _is_fitted(header, serving.model.checkpoint)
                    )
                bank, old = await catalog.write(bank.name, dumps.publish, bank, first.replace)
            except BaseException:
                await asyncio.shield(self._abandon(serving, bank))
                raise
        if old:
            await serving.keeper.see_off(old)
        return bank

    async def _begin(self, serving: Serving, header: snapshot.Header, request: api.RestoreBankRequest) -> Bank:
        checkpoint = serving.model.checkpoint
        header.name = bank_name(request.name or header.name)
        try:
            stored = Fingerprint(**header.fingerprint, encoders={})
            stored.require(await serving.directory.fingerprint(), "the snapshot", "this model")
        except TypeError:
            raise Corrupt("the snapshot's fingerprint is damaged") from None
        except Mismatch as error:
            raise Mismatch(f"{error}; restore it with its own model, and then run `msa reindex`") from None
        settings = _settings_of(header, checkpoint)
        fingerprint, settings = await serving.directory.pinned(settings, header.encoders)
        return await self._catalog.write(
            header.name, dumps.begin, header, fingerprint, settings, request.replace, self._presence.id
        )

    async def _abandon(self, serving: Serving, bank: Bank) -> None:
        with contextlib.suppress(MsaError):  # Then the keeper does it, once our claim has lapsed.
            if await self._catalog.write(bank.name, dumps.abandon, bank):
                await serving.eraser.erase([bank.uuid])


def _is_fitted(header: snapshot.Header, checkpoint: Checkpoint) -> bool:
    """True if the bank had a fitted router, and so must be encoded again."""
    is_adapted = header.router or not checkpoint.native or not header.settings.router_layers
    return bool(is_adapted) and not header.settings.encoder


def _settings_of(header: snapshot.Header, checkpoint: Checkpoint) -> BankSettings:
    given = header.settings
    if _is_fitted(header, checkpoint):
        return BankSettings(0, cosine=True).overridden_by(
            api.BankSettings(passage_tokens=given.passage_tokens), checkpoint
        )
    defaults = BankSettings.adapted_defaults if given.encoder else BankSettings.defaults
    return defaults(checkpoint).overridden_by(given, checkpoint)
