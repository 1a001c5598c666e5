"""Gateways share rates and changes of metadata, deleted banks are forgotten, and `max_chunks` follows deletions."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision = "6"
down_revision = "5"


def upgrade() -> None:
    op.add_column("api_keys", Column("spent", BigInteger, nullable=False, server_default="0"))
    op.add_column("deleted_banks", Column("erased", Double))
    op.create_index("deleted_banks_by_time", "deleted_banks", ["erased"])
    op.create_table(
        "relabellings",
        Column("bank", Text, primary_key=True),
        Column("version", BigInteger, primary_key=True),
        Column("first", BigInteger, nullable=False),
        Column("count", Integer, nullable=False),
    )
    op.create_index("passages_by_size", "passages", ["bank", "chunks"])
    op.execute(
        "UPDATE banks SET max_chunks = (SELECT coalesce(max(chunks), 0) FROM passages "
        "WHERE bank = banks.uuid AND (removed IS NULL OR removed > banks.visible_version))"
    )
    if op.get_bind().dialect.name == "postgresql":
        # By its statistics, a bank that was loaded since they were taken has no rows, and any index will do for it.
        for table in ("documents", "passages", "labels", "changes", "stamps"):
            op.execute(f"ALTER TABLE {table} ALTER COLUMN bank SET STATISTICS 0")
            # This changes nothing, but drops the statistics that the column already has.
            op.execute(f"ALTER TABLE {table} ALTER COLUMN bank TYPE text")
