"""All keys, usage and vector stores' records as one JSON file, for a backup. Of secrets it holds only hashes."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError
from sqlalchemy import Connection, select

from msa_core.errors import Corrupt, Mismatch
from msa_server import limits
from msa_server.gateway.catalog import keys, records, schema
from msa_server.gateway.catalog.records import Kind, Record
from msa_server.gateway.catalog.schema import api_keys, usage

_Name = Annotated[str, Field(pattern=f"^({limits.NAME_PATTERN})?$")]
_Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Moment = Annotated[float, Field(ge=0, lt=2.5e11)]


class _Key(BaseModel):
    name: _Name
    digest: _Digest
    grants: list[tuple[str, Literal["SCOPE_READ", "SCOPE_WRITE", "SCOPE_ADMIN"]]]
    rate: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    token_quota: _Count
    quota_period: Literal["PERIOD_DAY", "PERIOD_MONTH"]
    storage_quota: _Count
    expires: _Moment | None
    last_used: _Moment | None
    old_digest: _Digest | None
    old_expires: _Moment | None
    declared: bool
    filter: dict[str, Any]


class _Usage(BaseModel):
    key: _Name
    day: _Name
    bank: _Name
    gateway: _Name
    requests: _Count
    prompt_tokens: _Count
    completion_tokens: _Count


class _Record(BaseModel):
    kind: Kind
    holder: _Name
    id: _Name
    body: dict[str, Any]
    created: _Moment
    expires: _Moment | None


class Accounts(BaseModel):
    format: Literal[1] = 1
    keys: list[_Key]
    usage: list[_Usage]
    stores: list[_Record]


class Imported(NamedTuple):
    added: list[str]
    conflicts: list[str]


def export(db: Connection) -> bytes:
    rows = {"keys": db.execute(select(api_keys)).all(), "usage": db.execute(select(usage)).all()}
    rows["stores"] = db.execute(select(schema.records).where(schema.records.c.kind.in_(records.OF_BANKS))).all()
    return Accounts.model_validate(rows, from_attributes=True).model_dump_json().encode()


def parse(data: bytes) -> Accounts:
    try:
        return Accounts.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format",):
            raise Mismatch("the file of keys and usage has a later format than this release reads") from None
        raise Corrupt(f"the file of keys and usage is damaged: {first['msg']}") from None


def add_missing(db: Connection, accounts: Accounts) -> Imported:
    digests = {row.name: row.digest for row in db.execute(select(api_keys))}
    imported = Imported([], [])
    for key in accounts.keys:
        if key.name not in digests and key.digest not in digests.values():
            db.execute(api_keys.insert().values(key.model_dump()))
            digests[key.name] = key.digest
            imported.added.append(key.name)
        elif digests.get(key.name) != key.digest:
            imported.conflicts.append(key.name)
    keys.require_an_admin(db, "no key in the file has admin on every bank")

    missing = {(row.key, row.day, row.bank, row.gateway): row.model_dump() for row in accounts.usage}
    for known in db.execute(select(*usage.primary_key)):
        missing.pop(tuple(known), None)
    if missing:
        db.execute(usage.insert(), list(missing.values()))

    for record in accounts.stores:
        if not records.find(db, record.kind, record.holder, record.id):
            records.put(db, Record(**vars(record)))
    return imported
