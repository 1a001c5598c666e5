"""Finds and creates banks by name, for the model that this gateway serves."""

import re
from collections.abc import Mapping
from dataclasses import replace

from sqlalchemy import Connection

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_server import limits
from msa_server.gateway.banks.encoders import EncoderPins
from msa_server.gateway.catalog import banks, model_change, rebuilding
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.services import DEFAULT_BANK

_BANK_NAME = re.compile(limits.NAME_PATTERN)


def bank_name(name: str) -> str:
    if not _BANK_NAME.fullmatch(name or DEFAULT_BANK):
        raise InvalidArgument(f"{quoted(name)} can't name a bank: use up to 64 letters, digits, '.', '_' and '-'")
    return name or DEFAULT_BANK


class BankDirectory:
    def __init__(self, catalog: Database, cluster: Cluster, checkpoint: Checkpoint, pins: EncoderPins) -> None:
        self.defaults = BankSettings.defaults(checkpoint) if checkpoint.native else pins.adapted_defaults
        self._pins = pins
        self._catalog = catalog
        self._cluster = cluster
        self._checkpoint = checkpoint
        self._stand_in: Bank | None = None

    async def bank(self, name: str, may_be_new: bool = False) -> Bank:
        """The default bank, and one that `may_be_new`, read as empty until their first document."""
        if may_be_new or name in ("", DEFAULT_BANK):
            return await self.bank_or_empty(bank_name(name))
        return await self._catalog.read(banks.get, name)

    async def bank_or_empty(self, name: str) -> Bank:
        stored = await self._catalog.read(banks.find, name)
        return stored or Bank(name, "", self._cluster.fingerprint, self.defaults)

    async def with_default_encoders(self) -> Bank:
        """An empty adapted bank, as a new one would be."""
        if self._stand_in is None:
            fingerprint, settings = await self.pinned(self._pins.adapted_defaults)
            self._stand_in = Bank("", "", fingerprint, settings)
        return self._stand_in

    async def create(self, name: str, chosen: api.BankSettings) -> Bank:
        """Returns the bank of that name, if there already is one with these settings."""

        def choose(settings: BankSettings) -> BankSettings:
            return settings.overridden_by(chosen, self._checkpoint)

        name = bank_name(name)
        bank = await self._catalog.read(banks.find, name)
        if bank:
            banks.require_model(bank, await self.fingerprint())
            if choose(bank.settings) == bank.settings:
                return bank
            banks.require_unused(bank, choose(bank.settings))
        fingerprint, settings = await self.pinned(choose(bank.settings if bank else self.defaults))

        def ensure(db: Connection) -> Bank:
            model_change.require_unretired(db, fingerprint)
            before, after = banks.find(db, name), banks.ensure(db, name, fingerprint, settings, choose)
            if before and before.settings != after.settings:
                rebuilding.abandon(db, before)
            return after

        return await self._catalog.write(name, ensure)

    async def pinned(
        self, settings: BankSettings, known: Mapping[str, str] | None = None
    ) -> tuple[Fingerprint, BankSettings]:
        """What a new bank with these settings records. `known` has the pins that its models must have."""
        settings = self._pins.completed(settings)
        return replace(await self.fingerprint(), encoders=await self._pins.of(settings, known)), settings

    async def give_encoders(self, bank: Bank) -> None:
        """To a bank that lacks them."""
        fingerprint, settings = await self.pinned(bank.settings)
        fingerprint = replace(bank.fingerprint, encoders=fingerprint.encoders)
        await self._catalog.write(bank.name, banks.give_encoders, bank, fingerprint, settings)

    def serves(self, bank: Bank) -> bool:
        """False if another model encoded the bank."""
        return not bank.fingerprint.differences(self._cluster.fingerprint)

    def has_model_of(self, bank: Bank) -> bool:
        """True if this model encoded the bank, in whichever precision."""
        ours = self._cluster.fingerprint
        return not replace(bank.fingerprint, dtype=ours.dtype).differences(ours)

    def require_served(self, bank: Bank) -> None:
        banks.require_model(bank, self._cluster.fingerprint)

    async def fingerprint(self) -> Fingerprint:
        """The model's, with the precision that the nodes encode in."""
        if not self._cluster.fingerprint.dtype:
            await self._cluster.require("prefill")
        return self._cluster.fingerprint
