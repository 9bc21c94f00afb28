"""Opens the collector's database for a command."""

import contextlib
from collections.abc import AsyncIterator

import click

from spendfuse.settings import state_folder
from spendfuse_collector.store.database import Database, Unavailable, database_url


@contextlib.asynccontextmanager
async def opened_database(url: str | None = None) -> AsyncIterator[Database]:
    """The configured database, migrated. If it can't be used, the command fails and says why."""
    try:
        async with Database(url or database_url(state_folder())) as db:
            yield db
    except Unavailable as error:
        raise click.ClickException(str(error)) from None
