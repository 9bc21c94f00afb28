"""`spendfuse migrate`."""

import asyncio

import click


@click.command("migrate")
def command() -> None:
    """Bring the collector's database up to date. `serve` does this too.

    The database is SPENDFUSE_DATABASE_URL, else SQLite in the state folder.
    """
    asyncio.run(_migrate())


async def _migrate() -> None:
    from spendfuse_collector.cli.database import opened_database
    from spendfuse_collector.store.migrations import current_revision

    async with opened_database() as db:
        click.echo(f"{db.description} is up to date: revision {await db.read(current_revision)}.")
