"""API keys. Only a secret's hash is stored; secrets are random, so a plain hash is enough."""

import hashlib
import math
import re
import secrets
from collections.abc import Mapping

from sqlalchemy import Connection, select

from msa_core.errors import AlreadyExists, InvalidArgument, NotFound, quoted
from msa_core.proto import api
from msa_server import limits
from msa_server.gateway.catalog.schema import api_keys

EVERY_BANK = "*"
SCOPE = "keys:"
_INSTALLED = "operator"
_SHORTEST_SECRET = 16
_NAME = re.compile(limits.NAME_PATTERN)


def secret_digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def allows(key: api.Key, scope: "api.Scope", bank: str) -> bool:
    """Each scope includes those before it."""
    return any(grant.scope >= scope and grant.bank in (bank, EVERY_BANK) for grant in key.grants)


def every(db: Connection) -> dict[str, api.Key]:
    """By their secrets' digests."""
    return {
        row.digest: api.Key(
            name=row.name, grants=[api.Grant(bank=bank, scope=scope) for bank, scope in row.grants], rate=row.rate
        )
        for row in db.execute(select(api_keys).order_by(api_keys.c.name))
    }


def spent(db: Connection) -> dict[str, int]:
    """By name, for the keys that have a rate."""
    rows = db.execute(select(api_keys.c.name, api_keys.c.spent).where(api_keys.c.rate > 0))
    return {row.name: row.spent for row in rows}


def spend(db: Connection, requests: Mapping[str, int]) -> dict[str, int]:
    """Counts requests by their keys' names, and returns what `spent` then does."""
    for name, count in requests.items():
        db.execute(api_keys.update().where(api_keys.c.name == name).values(spent=api_keys.c.spent + count))
    return spent(db)


def create(db: Connection, key: api.Key) -> str:
    """Returns the secret."""
    limits.require_between("the number of a key's grants", len(key.grants), 1, limits.GRANTS)
    for name in (key.name, *(grant.bank for grant in key.grants if grant.bank != EVERY_BANK)):
        if not _NAME.fullmatch(name):
            raise InvalidArgument(
                f"{quoted(name)} can't name a key or a bank: use up to 64 letters, digits, '.', '_' and '-'"
            )
    if not all(api.SCOPE_READ <= grant.scope <= api.SCOPE_ADMIN for grant in key.grants):
        raise InvalidArgument("a grant's scope is read, write or admin")
    if not 0 <= key.rate < math.inf:
        raise InvalidArgument(f"a key's rate must be 0 or more, not {key.rate:g}")
    if key.name in [other.name for other in every(db).values()]:
        raise AlreadyExists(f"there is already a key {quoted(key.name)}")
    secret, grants = f"msa_{secrets.token_urlsafe(32)}", [[g.bank, api.Scope.Name(g.scope)] for g in key.grants]
    db.execute(api_keys.insert().values(name=key.name, digest=secret_digest(secret), grants=grants, rate=key.rate))
    _require_an_admin(db, "the first key must have admin on every bank, since all calls need a key from then on")
    return secret


def install(db: Connection, secret: str) -> None:
    """Makes or replaces the key whose secret the operator chose."""
    if len(secret) < _SHORTEST_SECRET or not (secret.isascii() and secret.isprintable()):
        raise InvalidArgument(f"an admin key has at least {_SHORTEST_SECRET} characters, all printable ASCII")
    digest, grants = secret_digest(secret), [[EVERY_BANK, api.Scope.Name(api.SCOPE_ADMIN)]]
    db.execute(api_keys.delete().where((api_keys.c.name == _INSTALLED) | (api_keys.c.digest == digest)))
    db.execute(api_keys.insert().values(name=_INSTALLED, digest=digest, grants=grants, rate=0))


def delete(db: Connection, name: str) -> None:
    if not _NAME.fullmatch(name) or not db.execute(api_keys.delete().where(api_keys.c.name == name)).rowcount:
        raise NotFound(f"there is no key {quoted(name)}")
    _require_an_admin(db, f"{quoted(name)} is the last key with admin on every bank; delete the others first")


def _require_an_admin(db: Connection, otherwise: str) -> None:
    if (keys := every(db).values()) and not any(allows(key, api.SCOPE_ADMIN, EVERY_BANK) for key in keys):
        raise InvalidArgument(otherwise)
