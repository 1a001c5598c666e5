"""What the OpenAI API calls the model. A client's name for it goes on working when the model is changed."""

import time
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from msa_core.errors import quoted
from msa_server.gateway.changing.models import ServedModels
from msa_server.http.failures import ModelNotFound

# A bank is listed as a model too, for clients that can choose nothing else.
_BANK = "bank:"


def bank_named(model: str | None) -> str:
    """Empty unless the model stands for a bank."""
    return model.removeprefix(_BANK) if model and model.startswith(_BANK) else ""


class ModelNames:
    def __init__(self, models: ServedModels, served: Sequence[str]) -> None:
        """`served` are the operator's names, if there are any."""
        self._models = models
        self._served = served
        self._created = int(time.time())

    @property
    def listed(self) -> Sequence[str]:
        return self._served or [self._models.current.model.checkpoint.name]

    def adapter_of(self, model: str | None) -> str:
        """Empty for the model itself. An adapter is served as a model of its own."""
        change = self._models.change
        real = [self._models.current.model.checkpoint.name, *([change.old.name, change.new.name] if change else [])]
        if (
            not model
            or bank_named(model)
            or model in ("default", *self._served, *real, *(PurePath(name).name for name in real))
        ):
            return ""
        if model not in self._models.adapters():
            names = ", ".join(quoted(card["id"], 200) for card in self.cards())
            raise ModelNotFound(f"there is no model {quoted(model)}; this server has {names}")
        return model

    def shown(self, model: str | None) -> str:
        """What a reply to a request for `model` calls it."""
        return self.adapter_of(model) or (
            model if model and (bank_named(model) or model in self.listed) else self.listed[0]
        )

    def cards(self, banks: Sequence[str] = ()) -> list[dict[str, Any]]:
        names = (*self.listed, *sorted(self._models.adapters()), *(_BANK + bank for bank in banks))
        return list(map(self.card_of, names))

    def card_of(self, model: str) -> dict[str, Any]:
        card = {"id": self.shown(model), "object": "model", "created": self._created, "owned_by": "msa-server"}
        card["max_model_len"] = min(serving.model.checkpoint.max_positions for serving in self._models.all)
        return card | {"parent": self.listed[0]} if self.adapter_of(model) or bank_named(model) else card
