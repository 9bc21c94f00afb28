"""Runs migrations on the collector's connection, or on its database for the `alembic` command."""

import asyncio

from alembic import context
from sqlalchemy import Connection

from spendfuse.settings import state_folder
from spendfuse_collector.store.database import Database, database_url
from spendfuse_collector.store.migrations import VERSION_TABLE
from spendfuse_collector.store.schema import declared_tables


def run_migrations(conn: Connection) -> None:
    context.configure(
        connection=conn,
        target_metadata=declared_tables(),
        version_table=VERSION_TABLE,
        render_as_batch=True,
    )
    context.run_migrations()


async def run_on_configured_database() -> None:
    async with Database(database_url(state_folder()), migrated=False) as db:
        await db.write(run_migrations)


if (given := context.config.attributes.get("connection")) is not None:
    run_migrations(given)
else:
    asyncio.run(run_on_configured_database())
