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
from msa_server.gateway.banks.directory import BankDirectory, bank_name
from msa_server.gateway.banks.presence import Presence
from msa_server.gateway.catalog import banks, dumps
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.maintenance.eraser import Eraser
from msa_server.gateway.maintenance.keeper import Keeper
from msa_server.gateway.maintenance.statuses import BankStatuses
from msa_server.gateway.snapshots.framing import records_of
from msa_server.gateway.snapshots.restoring import Restorer
from msa_server.gateway.snapshots.taking import SnapshotTaker
from msa_server.gateway.text.model import ServedModel
from msa_server.services import DEFAULT_BANK


class SnapshotCalls:
    def __init__(
        self,
        catalog: Database,
        directory: BankDirectory,
        presence: Presence,
        model: ServedModel,
        statuses: BankStatuses,
        keeper: Keeper,
        eraser: Eraser,
        taker: SnapshotTaker,
        restorer: Restorer,
    ) -> None:
        self._catalog = catalog
        self._directory = directory
        self._presence = presence
        self._model = model
        self._statuses = statuses
        self._keeper = keeper
        self._eraser = eraser
        self._taker = taker
        self._restorer = restorer

    async def snapshot_bank(self, request: api.SnapshotBankRequest) -> Stream[api.SnapshotBankResponse]:
        bank = await self._catalog.read(banks.get, request.name or DEFAULT_BANK)
        async with contextlib.aclosing(self._taker.take(bank)) as pieces:
            async for piece in pieces:
                yield api.SnapshotBankResponse(data=piece)

    async def restore_bank(self, requests: AsyncIterator[api.RestoreBankRequest]) -> api.RestoreBankResponse:
        first, catalog = await anext(requests, None), self._catalog
        if first is None:
            raise InvalidArgument("RestoreBank needs at least one message")

        async def pieces() -> AsyncIterator[bytes]:
            yield first.data
            async for request in requests:
                yield request.data

        async with contextlib.aclosing(records_of(pieces())) as records:
            header = (await anext(records)).header
            bank = await self._begin(header, first)
            try:
                async with running(self._presence.keep_claim(bank)):
                    await self._restorer.restore(
                        bank, records, with_states=not _is_fitted(header, self._model.checkpoint)
                    )
                bank, old = await catalog.write(bank.name, dumps.publish, bank, first.replace)
            except BaseException:
                await asyncio.shield(self._abandon(bank))
                raise
        if old:
            await self._keeper.see_off(old)
        return api.RestoreBankResponse(bank=await self._statuses.of(bank))

    async def _begin(self, header: snapshot.Header, request: api.RestoreBankRequest) -> Bank:
        checkpoint = self._model.checkpoint
        header.name = bank_name(request.name or header.name)
        try:
            stored = Fingerprint(**header.fingerprint, encoders={})
            stored.require(await self._directory.fingerprint(), "the snapshot", "this model")
        except TypeError:
            raise Corrupt("the snapshot's fingerprint is damaged") from None
        except Mismatch as error:
            raise Mismatch(f"{error}; restore it with its own model, and then run `msa reindex`") from None
        settings = _settings_of(header, checkpoint)
        fingerprint, settings = await self._directory.pinned(settings, header.encoders)
        return await self._catalog.write(
            header.name, dumps.begin, header, fingerprint, settings, request.replace, self._presence.id
        )

    async def _abandon(self, bank: Bank) -> None:
        with contextlib.suppress(MsaError):  # Then the keeper does it, once our claim has lapsed.
            if await self._catalog.write(bank.name, dumps.abandon, bank):
                await self._eraser.erase([bank.uuid])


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
