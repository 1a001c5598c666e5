"""Metadata, purging, moves between shards, several gateways, API keys, and banks that are being built."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, Text, column

from msa_server.gateway.catalog.migrations.versions.format_1 import USER_TEXT, create_table

revision = "2"
down_revision = "1"


def upgrade() -> None:
    additions: list[tuple[str, str, Any, str]] = [
        ("banks", "lineage", Text, ""),
        ("banks", "stage", Text, "serving"),
        ("banks", "documents", BigInteger, "0"),
        ("banks", "passages", BigInteger, "0"),
        ("banks", "horizon", BigInteger, "0"),
        ("shards", "last_version", BigInteger, "0"),
        ("documents", "metadata", JSON, "{}"),
        ("passages", "metadata", JSON, "{}"),
    ]
    for table, name, kind, default in additions:
        op.add_column(table, Column(name, kind, nullable=False, server_default=default))
    op.add_column("changes", Column("source", Integer))

    create_table("api_keys", {"name": Text}, {"digest": Text, "grants": JSON, "rate": Double})
    create_table("topology", {"shard": Integer}, {"state": Text}, nodes=JSON)
    labelled = {"bank": Text, "first": BigInteger, "count": Integer, "key": USER_TEXT}
    create_table("labels", {}, labelled, text=USER_TEXT, number=Double, flag=Boolean)
    create_table("moments", {"bank": Text, "version": BigInteger}, {"time": Double})
    create_table("leases", {"bank": Text, "gateway": Text, "kind": Text}, {"expires": Double}, version=BigInteger)
    progress = {"source": Text, "copied": BigInteger, "held_until": Double}
    create_table("rebuilds", {"bank": Text}, progress, target=BigInteger, source_target=BigInteger)

    op.create_index("passages_by_shard", "passages", ["bank", "shard", "removed"])
    op.create_index("labels_by_passage", "labels", ["bank", "first"])
    op.create_index("labels_by_text", "labels", ["bank", "key", "text"])
    op.create_index("labels_by_number", "labels", ["bank", "key", "number"])
    op.create_index("changes_by_number", "changes", ["bank", "number"])
    for name, table, key, condition in (
        ("failed_passages", "passages", "number", column("failure").is_not(None)),
        ("removals", "changes", "version", column("removal").is_(True)),
        ("moves", "changes", "position", column("source").is_not(None)),
    ):
        op.create_index(name, table, ["bank", key], sqlite_where=condition, postgresql_where=condition)

    op.execute(
        "UPDATE banks SET lineage = uuid,"
        " documents = (SELECT count(*) FROM documents WHERE bank = uuid),"
        " passages = (SELECT count(*) FROM passages WHERE bank = uuid AND removed IS NULL)"
    )
    op.execute("UPDATE shards SET last_version = (SELECT version FROM banks WHERE uuid = bank)")
    op.execute("INSERT INTO topology (shard, state) SELECT DISTINCT shard, 'active' FROM shards")
    op.execute("INSERT INTO moments (bank, version, time) SELECT uuid, visible_version, 0 FROM banks")
