"""Brings a catalog to today's format. Alembic's revision names are the format versions."""

from pathlib import Path

from sqlalchemy import Connection, inspect, select

from msa_core.errors import Mismatch
from msa_server.gateway.catalog.schema import FORMAT_VERSION, format_version

_OLDEST_FORMAT = 2


def migrate(db: Connection, name: str) -> None:
    """Within the caller's transaction, so a failure leaves the catalog as it was."""
    tables = inspect(db).get_table_names()
    version = db.scalar(select(format_version.c.version)) if format_version.name in tables else None
    if version == FORMAT_VERSION:
        return
    if version is not None and not _OLDEST_FORMAT <= version <= FORMAT_VERSION:
        raise Mismatch(f"{name} has format {version}; this release reads {_OLDEST_FORMAT} up to {FORMAT_VERSION}")
    if version is None and tables:
        raise Mismatch(f"{name} isn't a catalog, and holds other tables, such as {tables[0]}; use an empty database")

    from alembic import command  # Slow to import, and rarely needed.
    from alembic.config import Config

    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, str(FORMAT_VERSION))
    db.execute(format_version.update().values(version=FORMAT_VERSION))
