"""A document's layout, and each passage's place in it."""

from alembic import op
from sqlalchemy import JSON, Column

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("documents", Column("layout", JSON, nullable=False, server_default="{}"))
    op.add_column("passages", Column("place", JSON, nullable=False, server_default="{}"))
