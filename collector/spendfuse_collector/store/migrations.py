"""Brings a database up to this version's schema."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, inspect

from spendfuse.errors import ConfigurationError
from spendfuse_collector.store.backend import Unavailable
from spendfuse_collector.store.dialect import lock

if TYPE_CHECKING:
    from alembic.config import Config

# Our own, so that a database can be shared with another program that uses Alembic.
VERSION_TABLE = "spendfuse_version"

_PACKAGE = Path(__file__).parents[1]


def migrate(conn: Connection) -> None:
    """Apply what is missing. Replicas that start together take turns."""
    lock(conn, "migrate")
    current, known = current_revision(conn), known_revisions()
    if current == known[-1]:
        return
    if current is not None and current not in known:
        raise ConfigurationError(
            f"the database is at revision {current}, from a newer Spendfuse; upgrade this one"
        )
    from alembic import command

    command.upgrade(alembic_config(conn), "head")


def check_migrated(conn: Connection) -> None:
    if current_revision(conn) is None:
        raise Unavailable("the database has lost its tables; run spendfuse migrate")
    # Changes nothing, but a database that is only a standby refuses it.
    conn.exec_driver_sql(f"DELETE FROM {VERSION_TABLE} WHERE 1 = 0")


def current_revision(conn: Connection) -> str | None:
    if not inspect(conn).has_table(VERSION_TABLE):
        return None
    return conn.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()


def known_revisions() -> list[str]:
    """Read from the files' names, which spares most starts the import of Alembic."""
    return sorted(path.name.partition("_")[0] for path in _scripts().glob("versions/[0-9]*.py"))


def alembic_config(conn: Connection) -> Config:
    from alembic.config import Config

    config = Config(attributes={"connection": conn})
    config.set_main_option("script_location", str(_scripts()).replace("%", "%%"))
    return config


def _scripts() -> Path:
    in_wheel = _PACKAGE / "migrations"
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parents[1] / "alembic"
