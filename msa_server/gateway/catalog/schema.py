"""The catalog's tables."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Index, Integer, LargeBinary, MetaData, Table, Text

FORMAT_VERSION = 1

metadata = MetaData()

format_version = Table("format_version", metadata, Column("version", Integer, primary_key=True))

banks = Table(
    "banks",
    metadata,
    Column("uuid", Text, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("fingerprint", JSON, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("router", Text, nullable=False, default=""),
    Column("next_number", BigInteger, nullable=False, default=0),
    # The log's last position, and the latest one that every shard has applied.
    Column("version", BigInteger, nullable=False, default=0),
    Column("visible_version", BigInteger, nullable=False, default=0),
    # Of the largest passage so far. It bounds what a decode node reserves.
    Column("max_chunks", Integer, nullable=False, default=0),
)

# A replica that was down when a bank was deleted is told when it comes back.
deleted_banks = Table("deleted_banks", metadata, Column("uuid", Text, primary_key=True))

routers = Table(
    "routers", metadata, Column("hash", Text, primary_key=True), Column("data", LargeBinary, nullable=False)
)

shards = Table(
    "shards",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("shard", Integer, primary_key=True),
    Column("chunks", BigInteger, nullable=False),
    # Earlier versions of the bank have nothing on this shard.
    Column("first_version", BigInteger, nullable=False),
)

documents = Table(
    "documents",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("version", BigInteger, nullable=False),
    Column("digest", Text, nullable=False),
    Column("source", Text, nullable=False),
    # It came from --corpus.
    Column("preloaded", Boolean, nullable=False),
    Column("page_starts", JSON, nullable=False),
    Column("title", Text, nullable=False),
    Column("text", Text, nullable=False),
    Index("documents_in_order", "bank", "version"),
)

# A passage outlives its document's row, because a running request may read an older version.
passages = Table(
    "passages",
    metadata,
    Column("bank", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("document", Text, nullable=False),
    Column("shard", Integer, nullable=False),
    Column("chunks", Integer, nullable=False),
    Column("added", BigInteger, nullable=False),
    Column("removed", BigInteger),
    Column("failure", Text),
    Column("start", Integer, nullable=False),
    Column("page", Integer),
    Column("title", Text, nullable=False),
    Column("text", Text, nullable=False),
    Index("passages_by_document", "bank", "document", "removed"),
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
    # What it costs to encode; 0 for a removal.
    Column("tokens", Integer, nullable=False),
)
