"""API keys. Only a secret's hash is stored; secrets are random, so a plain hash is enough."""

import hashlib
import math
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp
from sqlalchemy import Connection, Row, func, select

from msa_core.errors import AlreadyExists, InvalidArgument, NotFound, quoted
from msa_core.proto import api
from msa_server import limits
from msa_server.gateway.catalog import holdings, usage
from msa_server.gateway.catalog.filters import parse_filter
from msa_server.gateway.catalog.schema import api_keys
from msa_server.metadata import plain

EVERY_BANK = "*"
SCOPE = "keys:"
OVERLAP_SECONDS = 86_400.0
_INSTALLED = "operator"
_SHORTEST_SECRET = 16
_NAME = re.compile(limits.NAME_PATTERN)


class Credential(NamedTuple):
    """What one secret opens, and until when."""

    key: api.Key
    # Of the key's newest secret.
    digest: str
    expires: float


def secret_digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def allows(key: api.Key, scope: "api.Scope", bank: str) -> bool:
    """Each scope includes those before it."""
    return any(grant.scope >= scope and grant.bank in (bank, EVERY_BANK) for grant in key.grants)


def period_start(key: api.Key, now: float) -> str:
    """The first day that counts towards its token quota."""
    today = datetime.fromtimestamp(now, UTC).date()
    return (today.replace(day=1) if key.quota_period == api.PERIOD_MONTH else today).isoformat()


def credentials(db: Connection) -> dict[str, Credential]:
    """By their secrets' digests."""
    found = {}
    for row in db.execute(select(api_keys)):
        key, expires = _key_of(row), math.inf if row.expires is None else row.expires
        found[row.digest] = Credential(key, row.digest, expires)
        if row.old_digest:
            found.setdefault(row.old_digest, Credential(key, row.digest, min(expires, row.old_expires)))
    return found


def listing(db: Connection) -> list[api.Key]:
    """With what each has used."""
    keys = list(map(_key_of, db.execute(select(api_keys).order_by(api_keys.c.name))))
    for key in keys:
        key.tokens_used = usage.tokens_since(db, key.name, period_start(key, time.time()))
        key.bytes_stored = holdings.of(db, key.name)
    return keys


def spent(db: Connection) -> dict[str, int]:
    """By name, for the keys that have a rate."""
    rows = db.execute(select(api_keys.c.name, api_keys.c.spent).where(api_keys.c.rate > 0))
    return {row.name: row.spent for row in rows}


def spend(db: Connection, requests: Mapping[str, int]) -> dict[str, int]:
    """Counts requests by their keys' names, and returns what `spent` then does."""
    for name, count in requests.items():
        db.execute(api_keys.update().where(api_keys.c.name == name).values(spent=api_keys.c.spent + count))
    return spent(db)


def note_uses(db: Connection, moments: Mapping[str, float]) -> None:
    for name, moment in moments.items():
        is_later = func.coalesce(api_keys.c.last_used, 0) < moment
        db.execute(api_keys.update().where(api_keys.c.name == name, is_later).values(last_used=moment))


def create(db: Connection, key: api.Key) -> str:
    """Returns the secret."""
    columns = _columns_of(key)
    if _find(db, key.name):
        raise AlreadyExists(f"there is already a key {quoted(key.name)}")
    secret = _new_secret()
    db.execute(api_keys.insert().values(digest=secret_digest(secret), **columns))
    require_an_admin(db, "the first key must have admin on every bank, since all calls need a key from then on")
    return secret


def update(db: Connection, key: api.Key) -> None:
    _set(db, _get(db, key.name).name, **_columns_of(key))
    require_an_admin(db, f"{quoted(key.name)} is the last key with admin on every bank")


def rotate(db: Connection, name: str, overlap_seconds: float) -> str:
    """Returns the new secret. One from before the last stops working."""
    if not 0 <= overlap_seconds <= limits.OVERLAP_SECONDS:
        raise InvalidArgument(f"the overlap must be between 0 and {limits.OVERLAP_SECONDS} s, not {overlap_seconds:g}")
    secret = _new_secret()
    _replace_secret(db, _get(db, name), secret_digest(secret), overlap_seconds)
    return secret


def install(db: Connection, secret: str) -> None:
    """Makes or replaces the admin key whose secret the operator chose."""
    digest, grants = _chosen_digest("an admin key", secret), [[EVERY_BANK, api.Scope.Name(api.SCOPE_ADMIN)]]
    db.execute(api_keys.delete().where((api_keys.c.name == _INSTALLED) | (api_keys.c.digest == digest)))
    db.execute(api_keys.insert().values(name=_INSTALLED, digest=digest, grants=grants, rate=0))


def declare(db: Connection, declared: Sequence[tuple[api.Key, str]]) -> None:
    """Makes the declared keys these, each with its secret. Another secret than before is a rotation."""
    names = [key.name for key, _ in declared]
    if len({*names, _INSTALLED}) <= len(names):
        raise InvalidArgument(f"each of --keys needs a name of its own, other than {_INSTALLED!r}")
    db.execute(api_keys.delete().where(api_keys.c.declared, api_keys.c.name.not_in(names)))
    for key, secret in declared:
        columns, digest = _columns_of(key), _chosen_digest(f"the secret of {quoted(key.name)}", secret)
        if other := db.scalar(select(api_keys.c.name).where(api_keys.c.digest == digest, api_keys.c.name != key.name)):
            raise InvalidArgument(f"the keys {quoted(key.name)} and {quoted(other)} have the same secret")
        if row := _find(db, key.name):
            _set(db, key.name, declared=True, **columns)
            if row.digest != digest:
                _replace_secret(db, row, digest, OVERLAP_SECONDS)
        else:
            db.execute(api_keys.insert().values(digest=digest, declared=True, **columns))
    require_an_admin(db, "no key has admin on every bank; declare one, or give MSA_ADMIN_KEY")


def delete(db: Connection, name: str) -> None:
    db.execute(api_keys.delete().where(api_keys.c.name == _get(db, name).name))
    require_an_admin(db, f"{quoted(name)} is the last key with admin on every bank; delete the others first")


def require_an_admin(db: Connection, otherwise: str) -> None:
    keys = [credential.key for credential in credentials(db).values()]
    if keys and not any(allows(key, api.SCOPE_ADMIN, EVERY_BANK) for key in keys):
        raise InvalidArgument(otherwise)


def _new_secret() -> str:
    return f"msa_{secrets.token_urlsafe(32)}"


def _chosen_digest(what: str, secret: str) -> str:
    if len(secret) < _SHORTEST_SECRET or not (secret.isascii() and secret.isprintable()):
        raise InvalidArgument(f"{what} has at least {_SHORTEST_SECRET} characters, all printable ASCII")
    return secret_digest(secret)


def _replace_secret(db: Connection, row: Row[Any], digest: str, overlap_seconds: float) -> None:
    _set(db, row.name, digest=digest, old_digest=row.digest, old_expires=time.time() + overlap_seconds)


def _set(db: Connection, name: str, /, **values: object) -> None:
    db.execute(api_keys.update().where(api_keys.c.name == name).values(values))


def _find(db: Connection, name: str) -> Row[Any] | None:
    return db.execute(select(api_keys).where(api_keys.c.name == name)).first() if _NAME.fullmatch(name) else None


def _get(db: Connection, name: str) -> Row[Any]:
    if row := _find(db, name):
        return row
    raise NotFound(f"there is no key {quoted(name)}")


def _columns_of(key: api.Key) -> dict[str, Any]:
    """What an operator chooses of a key, checked."""
    limits.require_between("the number of a key's grants", len(key.grants), 1, limits.GRANTS)
    for name in (key.name, *(grant.bank for grant in key.grants if grant.bank != EVERY_BANK)):
        if not _NAME.fullmatch(name):
            raise InvalidArgument(
                f"{quoted(name)} can't name a key or a bank: use up to 64 letters, digits, '.', '_' and '-'"
            )
    if not all(api.SCOPE_READ <= grant.scope <= api.SCOPE_ADMIN for grant in key.grants):
        raise InvalidArgument("a grant's scope is read, write or admin")
    for name, amount in (("rate", key.rate), ("token quota", key.token_quota), ("storage quota", key.storage_quota)):
        if not 0 <= amount < math.inf:
            raise InvalidArgument(f"a key's {name} must be 0 or more, not {amount:g}")
    if key.quota_period not in api.Period.values():
        raise InvalidArgument("a quota's period is a day or a month")
    limits.require_between("a key's expiry, in seconds since 1970,", key.expires.seconds, 0, limits.LATEST_SECONDS)
    parse_filter(filter := plain(key.filter))
    if filter and any(grant.scope == api.SCOPE_ADMIN for grant in key.grants):
        raise InvalidArgument("a key that is confined to a filter can't have admin, which works on whole banks")
    return {
        "name": key.name,
        "grants": [[grant.bank, api.Scope.Name(grant.scope)] for grant in key.grants],
        "rate": key.rate,
        "token_quota": key.token_quota,
        "quota_period": api.Period.Name(key.quota_period or api.PERIOD_DAY),
        "storage_quota": key.storage_quota,
        "expires": key.expires.seconds if key.HasField("expires") else None,
        "filter": filter,
    }


def _key_of(row: Row[Any]) -> api.Key:
    return api.Key(
        name=row.name,
        grants=[api.Grant(bank=bank, scope=scope) for bank, scope in row.grants],
        rate=row.rate,
        token_quota=row.token_quota,
        quota_period=row.quota_period,
        storage_quota=row.storage_quota,
        expires=_timestamp(row.expires),
        last_used=_timestamp(row.last_used),
        old_secret_expires=_timestamp(row.old_expires),
        filter=row.filter or None,
    )


def _timestamp(seconds: float | None) -> Timestamp | None:
    return None if seconds is None else Timestamp(seconds=int(seconds))
