"""The first format that was released."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text, column

revision = "2"
down_revision = None

USER_TEXT = Text().with_variant(LargeBinary(), "postgresql")


def create_table(name: str, key: dict[str, Any], required: dict[str, Any], **optional: Any) -> None:
    op.create_table(
        name,
        *(Column(column, kind, primary_key=True, autoincrement=False) for column, kind in key.items()),
        *(Column(column, kind, nullable=False, unique=column == "name") for column, kind in required.items()),
        *(Column(column, kind) for column, kind in optional.items()),
    )


def upgrade() -> None:
    create_table("format_version", {"version": Integer}, {})
    op.execute("INSERT INTO format_version VALUES (2)")
    _create_banks()
    _create_documents()
    _create_log()
    create_table("api_keys", {"name": Text}, {"digest": Text, "grants": JSON, "rate": Double})
    create_table("topology", {"shard": Integer}, {"state": Text}, nodes=JSON)
    create_table("leases", {"bank": Text, "gateway": Text, "kind": Text}, {"expires": Double}, version=BigInteger)


def _create_banks() -> None:
    identity = {"name": USER_TEXT, "lineage": Text, "stage": Text}
    encoding = {"fingerprint": JSON, "settings": JSON, "router": Text, "max_chunks": Integer}
    counters = ("next_number", "version", "visible_version", "documents", "passages", "horizon")
    create_table("banks", {"uuid": Text}, identity | encoding | dict.fromkeys(counters, BigInteger))
    create_table("deleted_banks", {"uuid": Text}, {})
    create_table("routers", {"hash": Text}, {"data": LargeBinary})
    share = dict.fromkeys(("chunks", "first_version", "last_version"), BigInteger)
    create_table("shards", {"bank": Text, "shard": Integer}, share)
    progress = {"source": Text, "copied": BigInteger, "held_until": Double}
    create_table("rebuilds", {"bank": Text}, progress, target=BigInteger, source_target=BigInteger)


def _create_documents() -> None:
    content = {"title": USER_TEXT, "text": USER_TEXT, "metadata": JSON}
    origin = {"version": BigInteger, "digest": Text, "source": USER_TEXT, "preloaded": Boolean, "page_starts": JSON}
    create_table("documents", {"bank": Text, "id": USER_TEXT}, origin | content)
    op.create_index("documents_in_order", "documents", ["bank", "version"])

    place = {"document": USER_TEXT, "shard": Integer, "chunks": Integer, "added": BigInteger, "start": Integer}
    optional = {"removed": BigInteger, "failure": USER_TEXT, "page": Integer}
    create_table("passages", {"bank": Text, "number": BigInteger}, place | content, **optional)
    op.create_index("passages_by_document", "passages", ["bank", "document", "removed"])
    op.create_index("passages_by_shard", "passages", ["bank", "shard", "removed"])
    _create_partial_index("failed_passages", "passages", "number", column("failure").is_not(None))

    labelled = {"bank": Text, "first": BigInteger, "count": Integer, "key": USER_TEXT}
    create_table("labels", {}, labelled, text=USER_TEXT, number=Double, flag=Boolean)
    op.create_index("labels_by_passage", "labels", ["bank", "first"])
    op.create_index("labels_by_text", "labels", ["bank", "key", "text"])
    op.create_index("labels_by_number", "labels", ["bank", "key", "number"])


def _create_log() -> None:
    change = {"version": BigInteger, "shard": Integer, "number": BigInteger, "removal": Boolean, "tokens": Integer}
    create_table("changes", {"bank": Text, "position": BigInteger}, change, source=Integer)
    op.create_index("changes_by_number", "changes", ["bank", "number"])
    _create_partial_index("removals", "changes", "version", column("removal").is_(True))
    _create_partial_index("moves", "changes", "position", column("source").is_not(None))
    create_table("moments", {"bank": Text, "version": BigInteger}, {"time": Double})


def _create_partial_index(name: str, table: str, key: str, condition: Any) -> None:
    op.create_index(name, table, ["bank", key], sqlite_where=condition, postgresql_where=condition)
