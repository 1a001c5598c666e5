"""Banks as wholes."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Select, bindparam, select

from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import Mismatch, NotFound, quoted
from msa_core.proto import node
from msa_server.gateway.catalog import records
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.gateway.catalog.schema import banks, deleted_banks, holdings, leases, rebuilds, shards


class Stage(StrEnum):
    SERVING = "serving"
    # A snapshot is being read into it.
    RESTORING = "restoring"
    # It is being reindexed: first the text is copied, and then it is encoded.
    COPYING = "copying"
    BUILDING = "building"
    # Another has taken its place, and requests may still be reading it.
    RETIRED = "retired"


class Share(NamedTuple):
    """A bank's part of one shard."""

    chunks: int
    first_version: int
    last_version: int

    def needed_at(self, version: int) -> bool:
        return self.first_version <= version and (self.chunks > 0 or version < self.last_version)


class Head(NamedTuple):
    """What tells a background loop whether a bank needs it."""

    lineage: str
    stage: str
    version: int
    visible_version: int
    horizon: int


@dataclass(frozen=True)
class Bank:
    name: str
    uuid: str
    fingerprint: Fingerprint
    settings: BankSettings
    lineage: str = ""
    stage: Stage = Stage.SERVING
    next_number: int = 0
    version: int = 0
    visible_version: int = 0
    visible_mark: int = 0
    horizon: int = 0
    documents: int = 0
    passages: int = 0
    max_chunks: int = 0
    shards: dict[int, Share] = field(default_factory=dict)

    @property
    def chunks(self) -> int:
        return sum(share.chunks for share in self.shards.values())

    def to_proto(self) -> node.Bank:
        return node.Bank(
            uuid=self.uuid,
            fingerprint=self.fingerprint.to_proto(),
            encoder=self.settings.encoders.get("encoder"),
            cosine=self.settings.cosine,
            adapted=self.settings.adapted,
            horizon=self.horizon,
            visible=node.Stamp(position=self.visible_version, mark=self.visible_mark),
        )


# Every request and every background round reads banks, and building a statement costs more than running it.
_ALL = select(banks, shards).outerjoin(shards, shards.c.bank == banks.c.uuid).order_by(banks.c.name, shards.c.shard)
_BY_UUID = _ALL.where(banks.c.uuid == bindparam("uuid"))
_SERVING_BY_NAME = _ALL.where(banks.c.name == bindparam("name"), banks.c.stage == Stage.SERVING)
_HEADS = select(banks.c.uuid, *(banks.c[name] for name in Head._fields))
_COLUMNS = banks.c.keys()


def find(db: Connection, name: str) -> Bank | None:
    return next(iter(_select(db, _SERVING_BY_NAME, name=name)), None)


def get(db: Connection, name: str) -> Bank:
    if bank := find(db, name):
        return bank
    raise NotFound(f"there is no bank {quoted(name)}; adding a document creates it")


def current(db: Connection, bank: Bank) -> Bank:
    """Its latest state, or that of the bank it was reindexed into. Not a stranger that has taken its name."""
    latest = find(db, bank.name)
    if latest is None or latest.lineage != bank.lineage:
        raise _gone(bank)
    return latest


def again(db: Connection, bank: Bank) -> Bank:
    """Its latest state, at whatever stage."""
    if found := by_uuid(db, bank.uuid):
        return found
    raise _gone(bank)


def by_uuid(db: Connection, uuid: str) -> Bank | None:
    return next(iter(_select(db, _BY_UUID, uuid=uuid)), None)


def heads(db: Connection) -> dict[str, Head]:
    """By UUID, at all stages. A thousand take a few milliseconds."""
    return {row[0]: Head._make(row[1:]) for row in db.execute(_HEADS).all()}


def every(db: Connection) -> list[Bank]:
    """At all stages."""
    return _select(db, _ALL)


def hold_documents(db: Connection) -> bool:
    return db.scalar(select(banks.c.uuid).where(banks.c.documents > 0).limit(1)) is not None


def create(
    db: Connection, name: str, fingerprint: Fingerprint, settings: BankSettings, stage: Stage, lineage: str = ""
) -> Bank:
    id = uuid.uuid4().hex
    values = {"fingerprint": vars(fingerprint), "settings": vars(settings), "lineage": lineage or id}
    db.execute(banks.insert().values(uuid=id, name=_slot(name, id, stage), stage=stage, **values))
    return _select(db, _BY_UUID, uuid=id)[0]


def ensure(
    db: Connection,
    name: str,
    fingerprint: Fingerprint,
    settings: BankSettings,
    choose: Callable[[BankSettings], BankSettings],
) -> Bank:
    """Creates the bank if it is new. One that `choose` would change gets `settings`, unless it has held a document."""
    bank = find(db, name)
    if bank is None:
        return create(db, name, fingerprint, settings, Stage.SERVING)
    require_model(bank, fingerprint)
    if (chosen := choose(bank.settings)) != bank.settings:
        require_unused(bank, chosen)
        update(db, bank, settings=vars(settings), fingerprint=vars(fingerprint))
    return get(db, name)


def require_unused(bank: Bank, settings: BankSettings) -> None:
    """Before it is given other settings."""
    if bank.next_number:
        key = next(key for key, value in vars(settings).items() if value != getattr(bank.settings, key))
        raise Mismatch(
            f"the bank {quoted(bank.name)} is encoded with {key} = {getattr(bank.settings, key)}; "
            "other settings need a new bank, or `msa reindex`"
        )


def give_encoders(db: Connection, bank: Bank, fingerprint: Fingerprint, settings: BankSettings) -> None:
    """The first gateway's stay, because passages may already be encoded with them."""
    if again(db, bank).settings.lacks_encoders:
        update(db, bank, settings=vars(settings), fingerprint=vars(fingerprint))


def require_model(bank: Bank, fingerprint: Fingerprint) -> None:
    try:
        bank.fingerprint.require(fingerprint, f"the bank {quoted(bank.name)}", "this model")
    except Mismatch as error:
        raise Mismatch(f"{error}; `msa reindex` encodes a bank again, or `msa model add` while serving") from None


def update(db: Connection, bank: Bank, **values: Any) -> None:
    db.execute(banks.update().where(banks.c.uuid == bank.uuid).values(values))


def set_stage(db: Connection, bank: Bank, stage: Stage) -> None:
    update(db, bank, stage=stage, name=_slot(bank.name, bank.uuid, stage))


def delete(db: Connection, name: str) -> list[str]:
    """With whatever is being built from it, or has been replaced by it. Returns their UUIDs."""
    related = _select(db, _ALL.where(banks.c.lineage == get(db, name).lineage))
    for bank in related:
        discard(db, bank)
    records.delete_of_bank(db, name)
    return [bank.uuid for bank in related]


def discard(db: Connection, bank: Bank) -> None:
    """Quick at any size: its documents are left for `erasing`."""
    if not db.execute(banks.delete().where(banks.c.uuid == bank.uuid)).rowcount:
        return
    for table in (shards, leases, rebuilds, holdings):
        db.execute(table.delete().where(table.c.bank == bank.uuid))
    db.execute(deleted_banks.insert().values(uuid=bank.uuid))


def _slot(name: str, id: str, stage: Stage) -> str:
    return name if stage == Stage.SERVING else f"{name}/{id}"


def _gone(bank: Bank) -> NotFound:
    return NotFound(f"there is no bank {quoted(bank.name)}, or it was deleted meanwhile")


def _select(db: Connection, query: Select[Any], **parameters: str) -> list[Bank]:
    """The query has a row for each of a bank's shards."""
    found: dict[str, Bank] = {}
    for row in db.execute(query, parameters):
        if row.uuid not in found:
            found[row.uuid] = _bank_of(row)
        if row.shard is not None:
            found[row.uuid].shards[row.shard] = Share(row.chunks, row.first_version, row.last_version)
    return list(found.values())


def _bank_of(row: Row[Any]) -> Bank:
    values = dict(zip(_COLUMNS, row, strict=False))
    values["name"] = row.name.partition("/")[0]
    values["stage"] = Stage(row.stage)
    values["fingerprint"] = Fingerprint(**row.fingerprint)
    values["settings"] = BankSettings.from_json(row.settings)
    return Bank(**values)
