"""Stamps on the log, and the file that each document was read from."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Text

from msa_server.gateway.catalog.migrations.versions.format_2 import USER_TEXT, create_table

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.add_column("banks", Column("visible_mark", BigInteger, nullable=False, server_default="0"))
    op.add_column("documents", Column("file", USER_TEXT, nullable=False, server_default=""))
    op.add_column("documents", Column("file_keys", JSON, nullable=False, server_default="[]"))
    create_table("stamps", {"bank": Text, "position": BigInteger}, {"mark": BigInteger})
    # The segments that exist have no stamps, which reads as the mark 0.
    op.execute("INSERT INTO stamps (bank, position, mark) SELECT uuid, version, 0 FROM banks WHERE version > 0")
