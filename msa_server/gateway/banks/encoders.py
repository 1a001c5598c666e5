"""Pins the models that an adapted bank names, so that every node runs the same ones for as long as it lasts."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from weakref import WeakValueDictionary

from msa_core.checkpoint import Checkpoint
from msa_core.proto import api
from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.bank_settings import DEFAULT_ENCODERS, BankSettings
from msa_server.gateway.catalog.database import Database
from msa_server.progress import open_encoder


class EncoderPins:
    def __init__(
        self, catalog: Database, checkpoint: Checkpoint, chosen: Mapping[str, str], require_operator: Callable[[], None]
    ) -> None:
        """`chosen` has the operator's models for new banks, by setting."""
        adapted = BankSettings.adapted_defaults(checkpoint)
        self.adapted_defaults = adapted.overridden_by(api.BankSettings(**chosen), checkpoint)  # type: ignore[arg-type]
        self._catalog = catalog
        self._require_operator = require_operator
        # By name. Those who want the same model share its download, and nobody else waits for it.
        self._opening: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def completed(self, settings: BankSettings) -> BankSettings:
        """With the default in place of each model that an adapted bank hasn't been given."""
        lacking = [name for name in DEFAULT_ENCODERS if settings.adapted and not getattr(settings, name)]
        return replace(settings, **{name: getattr(self.adapted_defaults, name) for name in lacking})

    async def of(self, settings: BankSettings, known: Mapping[str, str] | None = None) -> dict[str, str]:
        """By name. It downloads what is missing, and raises if a model differs from its `known` pin."""
        await self._require_trusted(set(settings.encoders.values()))
        pins = {}
        for setting, name in settings.encoders.items():
            async with self._opening.setdefault(name, asyncio.Lock()):
                files = await asyncio.to_thread(open_encoder, name, (known or {}).get(name, ""))
            (files.require_encoder if setting == "encoder" else files.require_reranker)()
            pins[name] = files.pin
        return pins

    async def _require_trusted(self, names: set[str]) -> None:
        """A name makes the servers download a model, or read a folder of theirs."""
        names -= set(self.adapted_defaults.encoders.values())
        if names and names.difference(*(bank.fingerprint.encoders for bank in await self._catalog.read(banks.every))):
            self._require_operator()
