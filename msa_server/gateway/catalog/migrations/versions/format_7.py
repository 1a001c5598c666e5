"""Usage, keys' limits and rotation, a second model beside the first, documents' times, and the OpenAI API's records."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text, false, text

revision = "7"
down_revision = "6"


def upgrade() -> None:
    op.add_column("api_keys", Column("token_quota", BigInteger, nullable=False, server_default="0"))
    op.add_column("api_keys", Column("quota_period", Text, nullable=False, server_default="PERIOD_DAY"))
    op.add_column("api_keys", Column("storage_quota", BigInteger, nullable=False, server_default="0"))
    op.add_column("api_keys", Column("expires", Double))
    op.add_column("api_keys", Column("last_used", Double))
    op.add_column("api_keys", Column("old_digest", Text))
    op.add_column("api_keys", Column("old_expires", Double))
    op.add_column("api_keys", Column("declared", Boolean, nullable=False, server_default=false()))
    op.add_column("api_keys", Column("filter", JSON, nullable=False, server_default="{}"))
    op.add_column("documents", Column("owner", Text, nullable=False, server_default=""))
    op.add_column("documents", Column("size", Integer, nullable=False, server_default="0"))
    op.add_column("rebuilds", Column("matches", JSON, nullable=False, server_default="[]"))
    op.create_index("rebuilds_by_source", "rebuilds", ["source"])
    op.create_table(
        "usage",
        *(Column(name, Text, primary_key=True) for name in ("key", "day", "bank", "gateway")),
        *(Column(name, BigInteger, nullable=False) for name in ("requests", "prompt_tokens", "completion_tokens")),
    )
    op.create_table(
        "holdings",
        Column("bank", Text, primary_key=True),
        Column("owner", Text, primary_key=True),
        Column("bytes", BigInteger, nullable=False),
    )
    op.create_index("holdings_by_owner", "holdings", ["owner"])
    op.create_table(
        "model_change",
        Column("stage", Text, primary_key=True),
        Column("old", JSON, nullable=False),
        Column("new", JSON, nullable=False),
        Column("nodes", JSON, nullable=False),
        Column("share", Double, nullable=False),
        Column("bank_shares", JSON, nullable=False),
    )
    for table in ("documents", "passages"):
        op.add_column(table, Column("time", Double))
        op.add_column(table, Column("expires", Double))
    expires = text("expires IS NOT NULL")
    op.create_index("expiring_documents", "documents", ["expires"], sqlite_where=expires, postgresql_where=expires)
    op.create_table(
        "records",
        *(Column(name, Text, primary_key=True) for name in ("kind", "holder", "id")),
        Column("created", Double, nullable=False),
        Column("expires", Double),
        Column("size", BigInteger, nullable=False),
        Column("body", JSON, nullable=False),
    )
    op.create_index("records_in_order", "records", ["kind", "holder", "created", "id"])
    op.create_index("records_by_id", "records", ["id"])
    op.create_index("records_by_expiry", "records", ["expires"])
    op.create_table(
        "file_parts",
        Column("file", Text, primary_key=True),
        Column("number", Integer, primary_key=True, autoincrement=False),
        Column("data", LargeBinary, nullable=False),
    )
