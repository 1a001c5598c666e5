"""The record of a change of model: from which to which, how far it is, and where traffic goes."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from sqlalchemy import Connection, select

from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import Mismatch
from msa_server.gateway.catalog.schema import model_change


class Phase(StrEnum):
    # Both models hold every bank, and traffic may move either way.
    TRIAL = "trial"
    # Banks pass to the new model one by one.
    RETIRING = "retiring"
    # The record stays, for gateways that are started with the old model's name.
    DONE = "done"


@dataclass(frozen=True)
class Model:
    """What a gateway needs to open it, and to know that it has the same."""

    fingerprint: Fingerprint
    revision: str | None

    @property
    def name(self) -> str:
        return self.fingerprint.model

    def matches(self, fingerprint: Fingerprint) -> bool:
        return not self.fingerprint.differences(fingerprint)

    def to_json(self) -> dict[str, Any]:
        return vars(self.fingerprint) | {"revision": self.revision}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        parts = {name: value for name, value in fields.items() if name != "revision"}
        return cls(Fingerprint(**parts), fields["revision"])


@dataclass(frozen=True)
class ModelChange:
    old: Model
    new: Model
    nodes: list[str]
    phase: Phase = Phase.TRIAL
    share: float = 0.0
    bank_shares: dict[str, float] = field(default_factory=dict)

    @property
    def is_under_way(self) -> bool:
        return self.phase != Phase.DONE

    def share_of(self, bank: str | None) -> float:
        """For the new model. None stands for requests without a bank."""
        return self.bank_shares.get(bank or "", self.share) if self.phase == Phase.TRIAL else 1.0


_RECORD = select(model_change)


def read(db: Connection) -> ModelChange | None:
    if row := db.execute(_RECORD).first():
        old, new = Model.from_json(row.old), Model.from_json(row.new)
        return ModelChange(old, new, row.nodes, Phase(row.stage), row.share, row.bank_shares)
    return None


def write(db: Connection, change: ModelChange | None) -> None:
    db.execute(model_change.delete())
    if change:
        models = {"old": change.old.to_json(), "new": change.new.to_json(), "nodes": change.nodes}
        traffic = {"share": change.share, "bank_shares": change.bank_shares}
        db.execute(model_change.insert().values(stage=change.phase, **models, **traffic))


def forget_retirement(db: Connection, fingerprint: Fingerprint) -> None:
    """For a model that is taken up again."""
    if (change := read(db)) and not change.is_under_way and change.old.matches(fingerprint):
        write(db, None)


def is_on_trial(db: Connection) -> bool:
    return bool(db.scalar(select(model_change.c.stage)) == Phase.TRIAL)


def require_unretired(db: Connection, fingerprint: Fingerprint) -> None:
    """Before a bank of that model is made."""
    if (change := read(db)) and change.phase != Phase.TRIAL and change.old.matches(fingerprint):
        raise Mismatch(f"the model {change.old.name} has been retired in favour of {change.new.name}")


def require_none(db: Connection, what: str) -> None:
    if (change := read(db)) and change.is_under_way:
        raise Mismatch(f"{what} while the model is being changed to {change.new.name}; see `msa model ls`")
