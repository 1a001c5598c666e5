"""The catalog's tables as they are today. A change here needs a new file in migrations/versions."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    false,
    func,
)
from sqlalchemy.types import TypeEngine

FORMAT_VERSION = 7


class UserText(TypeDecorator[str]):
    """Any Unicode, ordered by code point. PostgreSQL's own text refuses NUL, so there it is UTF-8 bytes."""

    impl = Text
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        return dialect.type_descriptor(LargeBinary()) if dialect.name == "postgresql" else Text()

    def process_bind_param(self, value: str | None, dialect: Dialect) -> Any:
        return value.encode() if value is not None and dialect.name == "postgresql" else value

    def process_result_value(self, value: Any, dialect: Dialect) -> str | None:
        return value.decode() if isinstance(value, bytes) else value


metadata = MetaData()

# Beside Alembic's own table, so that any release can tell a later format without knowing its migrations.
format_version = Table("format_version", metadata, Column("version", Integer, primary_key=True, autoincrement=False))

banks = Table(
    "banks",
    metadata,
    Column("uuid", Text, primary_key=True),
    # Of a bank that isn't serving, NAME/UUID.
    Column("name", UserText, nullable=False, unique=True),
    Column("fingerprint", JSON, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("next_number", BigInteger, nullable=False, default=0),
    # The log's last position, and the latest one that every shard has applied.
    Column("version", BigInteger, nullable=False, default=0),
    Column("visible_version", BigInteger, nullable=False, default=0),
    # Of the largest passage at the visible version or a later one. It bounds what a decode node reserves.
    Column("max_chunks", Integer, nullable=False, default=0),
    # Shared with the banks that it is reindexed into, so that writers can follow it there.
    Column("lineage", Text, nullable=False),
    Column("stage", Text, nullable=False),
    Column("documents", BigInteger, nullable=False, default=0),
    Column("passages", BigInteger, nullable=False, default=0),
    # What was removed at or before this version has been purged.
    Column("horizon", BigInteger, nullable=False, default=0),
    # The mark of `visible_version`, from `stamps`.
    Column("visible_mark", BigInteger, nullable=False, default=0),
)

# A replica that was down when a bank was deleted is told when it comes back.
deleted_banks = Table(
    "deleted_banks",
    metadata,
    Column("uuid", Text, primary_key=True),
    # When the last of its rows went. Null while some are left.
    Column("erased", Double),
    Index("deleted_banks_by_time", "erased"),
)

api_keys = Table(
    "api_keys",
    metadata,
    Column("name", Text, primary_key=True),
    # The SHA-256 of its secret.
    Column("digest", Text, nullable=False),
    # Pairs of a bank's name and a scope.
    Column("grants", JSON, nullable=False),
    Column("rate", Double, nullable=False),
    # The requests that all gateways have counted towards its rate.
    Column("spent", BigInteger, nullable=False, server_default="0"),
    Column("token_quota", BigInteger, nullable=False, server_default="0"),
    Column("quota_period", Text, nullable=False, server_default="PERIOD_DAY"),
    Column("storage_quota", BigInteger, nullable=False, server_default="0"),
    Column("expires", Double),
    Column("last_used", Double),
    # After a rotation: the secret before, and until when it works.
    Column("old_digest", Text),
    Column("old_expires", Double),
    # It comes from the gateways' --keys, and goes when they no longer name it.
    Column("declared", Boolean, nullable=False, server_default=false()),
    Column("filter", JSON, nullable=False, server_default="{}"),
)

# Each run of a gateway keeps its own totals, so that writing them twice counts nothing twice.
usage = Table(
    "usage",
    metadata,
    Column("key", Text, primary_key=True),
    Column("day", Text, primary_key=True),
    Column("bank", Text, primary_key=True),
    Column("gateway", Text, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
)

# The sum of `size` over a bank's documents, for each key that owns some.
holdings = Table(
    "holdings",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("owner", Text, primary_key=True),
    Column("bytes", BigInteger, nullable=False),
    Index("holdings_by_owner", "owner"),
)

# The latest change of model, if there has been one. It has at most one row.
model_change = Table(
    "model_change",
    metadata,
    Column("stage", Text, primary_key=True),
    # Each is a fingerprint, with the model's `revision`.
    Column("old", JSON, nullable=False),
    Column("new", JSON, nullable=False),
    # The addresses that were given for the new model's nodes.
    Column("nodes", JSON, nullable=False),
    # Of the traffic, for the new model: by default, and by bank's name.
    Column("share", Double, nullable=False),
    Column("bank_shares", JSON, nullable=False),
)

# The cluster's shards.
topology = Table(
    "topology",
    metadata,
    Column("shard", Integer, primary_key=True, autoincrement=False),
    Column("state", Text, nullable=False),
    # Set if it was added while serving: the addresses that were given then, if any.
    Column("nodes", JSON(none_as_null=True)),
)

# Each bank's share of a shard.
shards = Table(
    "shards",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("shard", Integer, primary_key=True),
    Column("chunks", BigInteger, nullable=False),
    # The versions of its first and last changes.
    Column("first_version", BigInteger, nullable=False),
    Column("last_version", BigInteger, nullable=False),
)

documents = Table(
    "documents",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("id", UserText, primary_key=True),
    Column("version", BigInteger, nullable=False),
    # Of all that is encoded, which leaves out the metadata.
    Column("digest", Text, nullable=False),
    Column("source", UserText, nullable=False),
    # It came from --corpus.
    Column("preloaded", Boolean, nullable=False),
    Column("page_starts", JSON, nullable=False),
    Column("title", UserText, nullable=False),
    Column("text", UserText, nullable=False),
    Column("metadata", JSON, nullable=False),
    # As in an Origin. Empty if it wasn't read from a file, or was stored in format 2.
    Column("file", UserText, nullable=False),
    Column("file_keys", JSON, nullable=False),
    # Those of a Document's `markdown`, `slides` and `sheet` that are set.
    Column("layout", JSON, nullable=False),
    # The name of the key that wrote it, if any, and then the bytes of its title and text.
    Column("owner", Text, nullable=False, server_default=""),
    Column("size", Integer, nullable=False, server_default="0"),
    # Null if it was stored before format 7.
    Column("time", Double),
    Column("expires", Double),
    Index("documents_in_order", "bank", "version"),
)

# A passage outlives its document's row, because a running request may read an older version.
passages = Table(
    "passages",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("document", UserText, nullable=False),
    Column("shard", Integer, nullable=False),
    Column("chunks", Integer, nullable=False),
    Column("added", BigInteger, nullable=False),
    Column("removed", BigInteger),
    Column("failure", UserText),
    Column("start", Integer, nullable=False),
    Column("page", Integer),
    Column("title", UserText, nullable=False),
    Column("text", UserText, nullable=False),
    Column("metadata", JSON, nullable=False),
    # Those of a Place's fields that are set.
    Column("place", JSON, nullable=False),
    # The document's.
    Column("time", Double),
    Column("expires", Double),
    Index("passages_by_document", "bank", "document", "removed"),
    Index("passages_by_shard", "bank", "shard", "removed"),
    Index("passages_by_size", "bank", "chunks"),
)

# One value of the metadata of `count` passages from the number `first`. One of the last three is set.
labels = Table(
    "labels",
    metadata,
    Column("bank", Text, nullable=False),
    Column("first", BigInteger, nullable=False),
    Column("count", Integer, nullable=False),
    Column("key", UserText, nullable=False),
    Column("text", UserText),
    Column("number", Double),
    Column("flag", Boolean),
    Index("labels_by_passage", "bank", "first"),
    Index("labels_by_text", "bank", "key", "text"),
    Index("labels_by_number", "bank", "key", "number"),
)

changes = Table(
    "changes",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("version", BigInteger, nullable=False),
    Column("shard", Integer, nullable=False),
    Column("number", BigInteger, nullable=False),
    Column("removal", Boolean, nullable=False),
    # What it costs to encode; 0 for a removal or a move.
    Column("tokens", Integer, nullable=False),
    # For an addition that is a move, the shard that the passage leaves.
    Column("source", Integer),
    Index("changes_by_number", "bank", "number"),
)

# At `version`, `count` passages from the number `first` got other metadata. They are kept until the horizon passes.
relabellings = Table(
    "relabellings",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("version", BigInteger, primary_key=True),
    Column("first", BigInteger, nullable=False),
    Column("count", Integer, nullable=False),
)

# A random mark on each transaction's positions in the log, up to `position`. They are never purged.
stamps = Table(
    "stamps",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("mark", BigInteger, nullable=False),
)

# When each version past the horizon became visible. Times are seconds since 1970, by a gateway's clock.
moments = Table(
    "moments",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("version", BigInteger, primary_key=True),
    Column("time", Double, nullable=False),
)

# What a gateway is doing with a bank. They expire, so a dead gateway holds nothing for long.
leases = Table(
    "leases",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("gateway", Text, primary_key=True),
    # "reading" from `version` on, or "encoding".
    Column("kind", Text, primary_key=True),
    Column("version", BigInteger),
    Column("expires", Double, nullable=False),
)

# A bank that is being built from the text of its `source`.
rebuilds = Table(
    "rebuilds",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("source", Text, nullable=False),
    # The source's version up to which its writes have been copied.
    Column("copied", BigInteger, nullable=False, default=0),
    # The bank at `target` holds what the source does at `source_target`.
    Column("target", BigInteger),
    Column("source_target", BigInteger),
    # Until then the source's visible version stays at or below `source_target`.
    Column("held_until", Double, nullable=False, default=0),
    # Recent pairs of a version of the bank, and the version of the source that it then held all of.
    Column("matches", JSON, nullable=False, server_default="[]"),
    Index("rebuilds_by_source", "source"),
)

# What the OpenAI API keeps beside banks: uploaded files, responses, and vector stores with their files and batches.
records = Table(
    "records",
    metadata,
    Column("kind", Text, primary_key=True),
    # The name of the bank that it goes with, or of the key that it belongs to.
    Column("holder", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("created", Double, nullable=False),
    Column("expires", Double),
    # What it counts towards its key's storage quota.
    Column("size", BigInteger, nullable=False),
    Column("body", JSON, nullable=False),
    Index("records_in_order", "kind", "holder", "created", "id"),
    Index("records_by_id", "id"),
    Index("records_by_expiry", "expires"),
)

# An uploaded file's bytes.
file_parts = Table(
    "file_parts",
    metadata,
    Column("file", Text, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("data", LargeBinary, nullable=False),
)

_expires = documents.c.expires.is_not(None)
Index("expiring_documents", documents.c.expires, sqlite_where=_expires, postgresql_where=_expires)

for _name, _column, _condition in (
    ("failed_passages", passages.c.number, passages.c.failure.is_not(None)),
    ("removals", changes.c.version, changes.c.removal.is_(True)),
    ("moves", changes.c.position, changes.c.source.is_not(None)),
):
    Index(_name, _column.table.c.bank, _column, sqlite_where=_condition, postgresql_where=_condition)

# A passage that hasn't been removed. A planner can't take this for a way into an index, and so goes by a better one.
IS_LIVE = func.coalesce(passages.c.removed, -1) == -1
