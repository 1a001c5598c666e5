"""Banks, documents, passages and the log."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Integer, LargeBinary, Text

revision = "1"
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
    op.execute("INSERT INTO format_version VALUES (1)")
    counters = {"next_number": BigInteger, "version": BigInteger, "visible_version": BigInteger, "max_chunks": Integer}
    create_table(
        "banks", {"uuid": Text}, {"name": USER_TEXT, "fingerprint": JSON, "settings": JSON, "router": Text} | counters
    )
    create_table("deleted_banks", {"uuid": Text}, {})
    create_table("routers", {"hash": Text}, {"data": LargeBinary})
    create_table("shards", {"bank": Text, "shard": Integer}, {"chunks": BigInteger, "first_version": BigInteger})
    content = {"title": USER_TEXT, "text": USER_TEXT}
    origin = {"version": BigInteger, "digest": Text, "source": USER_TEXT, "preloaded": Boolean, "page_starts": JSON}
    create_table("documents", {"bank": Text, "id": USER_TEXT}, origin | content)
    op.create_index("documents_in_order", "documents", ["bank", "version"])
    place = {"document": USER_TEXT, "shard": Integer, "chunks": Integer, "added": BigInteger, "start": Integer}
    create_table(
        "passages",
        {"bank": Text, "number": BigInteger},
        place | content,
        removed=BigInteger,
        failure=USER_TEXT,
        page=Integer,
    )
    op.create_index("passages_by_document", "passages", ["bank", "document", "removed"])
    create_table(
        "changes",
        {"bank": Text, "position": BigInteger},
        {"version": BigInteger, "shard": Integer, "number": BigInteger, "removal": Boolean, "tokens": Integer},
    )
