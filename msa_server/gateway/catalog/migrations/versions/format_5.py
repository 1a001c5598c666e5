"""Fitted routers are gone. Their banks disown what the shards hold, and so are encoded again from their text."""

import secrets

from alembic import op
from sqlalchemy import JSON, column, select, table

revision = "5"
down_revision = "4"

_BANKS = table("banks", column("settings", JSON), *map(column, ("uuid", "version", "visible_mark")))
_STAMPS = table("stamps", *map(column, ("bank", "position", "mark")))


def upgrade() -> None:
    db = op.get_bind()
    for uuid, version, old in db.execute(select(_BANKS.c.uuid, _BANKS.c.version, _BANKS.c.settings)).all():
        is_fitted = bool(old.get("router_heads"))
        layers = [] if is_fitted else old["router_layers"]
        settings = {"passage_tokens": old["passage_tokens"], "cosine": old["cosine"], "router_layers": layers}
        own = _BANKS.update().where(_BANKS.c.uuid == uuid)
        db.execute(own.values(settings=settings))
        if is_fitted and version:
            mark = secrets.randbits(62) + 1
            db.execute(_STAMPS.delete().where(_STAMPS.c.bank == uuid))
            db.execute(_STAMPS.insert().values(bank=uuid, position=version, mark=mark))
            db.execute(own.values(visible_mark=mark))
    op.drop_table("routers")
    op.drop_column("banks", "router")
