"""The steps of a change of model. Each bank gets a twin: a rebuild for the new model, which follows its writes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import Connection, select

from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import Mismatch, NotFound, quoted
from msa_server.gateway.catalog import banks, model_change, purging, reading, rebuilding, schema
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.model_change import ModelChange, Phase


class Standing(NamedTuple):
    """How far one bank has come."""

    bank: Bank
    # None if it has none yet, or is the new model's already.
    twin: Bank | None
    ready: bool
    # The passages that only the old model could encode.
    failed: int = 0


def begin(db: Connection, change: ModelChange) -> None:
    """It is no error if that very change is under way."""
    known = model_change.read(db)
    if known and known.phase == Phase.TRIAL and known.new.matches(change.new.fingerprint):
        model_change.write(db, replace(known, nodes=change.nodes or known.nodes))
        return
    model_change.require_none(db, "another model can't be added")
    for bank in banks.every(db):
        if bank.stage in (Stage.COPYING, Stage.BUILDING):
            raise Mismatch(f"the bank {quoted(bank.name)} is being reindexed; wait for that, or cancel it")
        if bank.stage == Stage.SERVING:
            banks.require_model(bank, change.old.fingerprint)
    model_change.write(db, change)


def require_servable(db: Connection, fingerprint: Fingerprint, follows: bool) -> str:
    """For a gateway that starts with this model. Returns the dtype of the model's banks, if it has any.

    Banks may also be the other model's in a change that is under way, or with `follows`, in one that retired this.
    """
    change = model_change.read(db)
    pair = [change.old, change.new] if change and (change.is_under_way or follows) else []
    others = pair if any(model.matches(fingerprint) for model in pair) else []
    if change and change.is_under_way and not others:
        raise Mismatch(f"the model is being changed from {change.old.name} to {change.new.name}; start with either")
    dtype = ""
    for bank in banks.every(db):
        if not bank.fingerprint.differences(fingerprint):
            if bank.stage == Stage.SERVING or (change and change.is_under_way):
                dtype = bank.fingerprint.dtype
        elif bank.stage == Stage.SERVING and not any(model.matches(bank.fingerprint) for model in others):
            banks.require_model(bank, fingerprint)
    return dtype


def require_current(db: Connection, fingerprint: Fingerprint) -> None:
    """Before the nodes of the model that answers are replaced by nodes of this one."""
    change = model_change.read(db)
    if change and change.is_under_way and not change.old.matches(fingerprint):
        raise Mismatch(f"{change.old.name} is still in use; run `msa model retire` first")
    if change and not change.is_under_way and change.old.matches(fingerprint):
        raise Mismatch(f"{change.old.name} has been retired; name {change.new.name} in its place")
    require_servable(db, fingerprint, follows=False)


def on_trial(db: Connection) -> ModelChange:
    """Raises unless a change is under way that can still go either way."""
    change = model_change.read(db)
    if not change or not change.is_under_way:
        raise NotFound("no change of model is under way; `msa model add` begins one")
    if change.phase == Phase.RETIRING:
        raise Mismatch(f"{change.old.name} is being retired, and there is no way back")
    return change


def lacking(db: Connection) -> list[Bank]:
    """The old model's banks that have no twin."""
    change, stored = model_change.read(db), schema.banks.c
    alone = select(stored.uuid).where(
        stored.stage == Stage.SERVING, stored.uuid.not_in(select(schema.rebuilds.c.source))
    )
    found = (banks.by_uuid(db, uuid) for uuid in db.scalars(alone).all())
    return [bank for bank in found if bank and change and change.old.matches(bank.fingerprint)]


def create(db: Connection, source: Bank, fingerprint: Fingerprint, settings: BankSettings) -> None:
    """Unless the change has been cancelled, or the bank has changed, since it was read."""
    change, latest = model_change.read(db), banks.find(db, source.name)
    is_as_read = latest and (latest.uuid, latest.settings) == (source.uuid, source.settings)
    if is_as_read and change and change.new.matches(fingerprint) and not rebuilding.successor(db, source):
        rebuilding.begin(db, source, fingerprint, settings)


def shift(db: Connection, share: float, names: Sequence[str]) -> None:
    change = on_trial(db)
    if names:
        given = {banks.get(db, name).name: share for name in names}
        model_change.write(db, replace(change, bank_shares=change.bank_shares | given))
    else:
        model_change.write(db, replace(change, share=share, bank_shares={}))


def standings(db: Connection, change: ModelChange) -> list[Standing]:
    by_uuid = {bank.uuid: bank for bank in banks.every(db)}
    successors, failed = rebuilding.successors(db), reading.failed_passages(db)
    found = []
    for bank in (bank for bank in by_uuid.values() if bank.stage == Stage.SERVING):
        if twin := by_uuid.get(successors.get(bank.uuid, "")):
            lost = max(0, failed.get(twin.uuid, 0) - failed.get(bank.uuid, 0))
            found.append(Standing(bank, twin, rebuilding.shown_version(db, twin) is not None and not lost, lost))
        else:
            found.append(Standing(bank, None, change.new.matches(bank.fingerprint)))
    return found


def retire(db: Connection) -> None:
    """From now on each twin takes its bank's place as soon as it can."""
    change = model_change.read(db)
    if not change or change.phase == Phase.TRIAL:
        model_change.write(db, replace(on_trial(db), phase=Phase.RETIRING))


def finish(db: Connection) -> None:
    """If every bank has passed to the new model."""
    change = model_change.read(db)
    if change and change.phase == Phase.RETIRING and not rebuilding.successors(db) and not lacking(db):
        model_change.write(db, replace(change, phase=Phase.DONE))


def cancel(db: Connection) -> ModelChange:
    """Twins are retired, not discarded, because requests may be reading them."""
    change = on_trial(db)
    for uuid in rebuilding.successors(db).values():
        if twin := banks.by_uuid(db, uuid):
            purging.retire(db, twin)
    db.execute(schema.rebuilds.delete())
    model_change.write(db, None)
    return change
