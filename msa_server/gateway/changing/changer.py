"""The background work of a change of model: gives each bank a twin, and ends the change once all have switched."""

from dataclasses import replace

from msa_server.gateway.catalog import twins
from msa_server.gateway.catalog.bank_settings import DEFAULT_ENCODERS, BankSettings
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.dialects import EVERYTHING
from msa_server.gateway.catalog.model_change import Phase
from msa_server.gateway.changing.models import ServedModels
from msa_server.gateway.indexing.rounds import Rounds
from msa_server.gateway.indexing.trouble import Trouble
from msa_server.gateway.serving import Serving


class Changer:
    def __init__(self, catalog: Database, models: ServedModels) -> None:
        self.rounds = Rounds(self._round)
        # By name, why a bank can't be given a twin.
        self.troubles: dict[str, Trouble] = {}
        self._catalog = catalog
        self._models = models

    def raise_if_stuck(self, waiting_since: float, consequence: str) -> None:
        for trouble in (self.rounds.trouble, *self.troubles.values()):
            trouble.raise_if_lasting(waiting_since, consequence)

    async def _round(self) -> bool:
        models = self._models
        await models.refresh()
        old, new, change = models.current, models.next, models.change
        if not new or not change:
            self.troubles = {}
            return False

        lacking = await self._catalog.read(twins.lacking)
        self.troubles = {bank.name: self.troubles.get(bank.name) or Trouble() for bank in lacking}
        for bank in lacking:
            with self.troubles[bank.name].noting():
                pinned = await new.directory.pinned(_settings_for(bank, old, new), bank.fingerprint.encoders)
                await self._catalog.write(bank.name, twins.create, bank, *pinned)
                new.keeper.rounds.wake()
        if change.phase == Phase.RETIRING:
            await self._catalog.write(EVERYTHING, twins.finish)
        return False


def _settings_for(bank: Bank, old: Serving, new: Serving) -> BankSettings:
    """The new model's defaults, but for what was chosen for the bank and still applies."""
    given, settings = bank.settings, new.directory.defaults
    if given.adapted and settings.adapted:
        settings = replace(settings, **{name: getattr(given, name) for name in DEFAULT_ENCODERS})
    if given.passage_tokens != old.directory.defaults.passage_tokens:
        settings = replace(settings, passage_tokens=min(given.passage_tokens, new.model.checkpoint.max_positions // 2))
    return settings
