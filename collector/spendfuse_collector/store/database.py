"""Runs plain functions of a connection, each in one transaction, on Postgres or SQLite."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, Self

from sqlalchemy import Connection

from spendfuse.errors import ConfigurationError
from spendfuse_collector.store.backend import Backend, T
from spendfuse_collector.store.backend import Unavailable as Unavailable
from spendfuse_collector.store.dialect import PENDING_TOPICS
from spendfuse_collector.store.migrations import migrate
from spendfuse_collector.store.signals import Signals

P = ParamSpec("P")


def database_url(home: Path) -> str:
    """SPENDFUSE_DATABASE_URL, else the state folder's SQLite file."""
    return os.environ.get("SPENDFUSE_DATABASE_URL", "").strip() or sqlite_url(home)


def sqlite_url(home: Path) -> str:
    return f"sqlite:///{home / 'spendfuse.db'}"


class Database:
    """`async with Database(url) as db` opens and migrates it."""

    def __init__(self, url: str, *, migrated: bool = True) -> None:
        self._backend = _backend_for(url)
        self._migrated = migrated
        self._listener: asyncio.Task[None] | None = None
        self.signals = Signals()

    @property
    def description(self) -> str:
        return self._backend.description

    async def __aenter__(self) -> Self:
        try:
            await self._backend.open()
            if self._migrated:
                await self.write(migrate)
        except BaseException:
            await self._backend.close()
            raise
        self._listener = asyncio.create_task(self._backend.listen(self.signals.send))
        return self

    async def __aexit__(self, *error: object) -> None:
        if self._listener:
            self._listener.cancel()
            await asyncio.wait([self._listener])
        await self._backend.close()

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run the function on one snapshot. It can't write."""
        return await self._run(lambda conn: work(conn, *args, **kwargs), writes=False)

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run the function and commit. It may be run again, so it changes only the database."""
        return await self._run(lambda conn: work(conn, *args, **kwargs), writes=True)

    async def _run(self, work: Callable[[Connection], T], *, writes: bool) -> T:
        undone = False

        def transaction(conn: Connection) -> tuple[T, set[str]]:
            nonlocal undone
            undone = True
            topics = conn.info[PENDING_TOPICS] = set[str]()
            result = work(conn)
            undone = False
            conn.commit()
            return result, topics

        try:
            result, topics = await self._backend.run(transaction, writes=writes)
        except Unavailable:
            if not undone:
                raise
            # Most often a pooled connection from before the server's restart.
            result, topics = await self._backend.run(transaction, writes=writes)
        for topic in topics:
            self.signals.send(topic)
        return result


def _backend_for(url: str) -> Backend:
    scheme, _, rest = url.partition("://")
    kind = scheme.lower().partition("+")[0]
    if kind in ("postgres", "postgresql"):
        from spendfuse_collector.store.postgres import Postgres

        return Postgres(f"postgresql://{rest}")
    if kind == "sqlite" and rest.startswith("/") and rest not in ("/", "/:memory:"):
        from spendfuse_collector.store.sqlite import Sqlite

        return Sqlite(Path(rest[1:]).expanduser().absolute())
    raise ConfigurationError(
        "SPENDFUSE_DATABASE_URL must look like postgres://user:password@host:5432/name "
        "or sqlite:////absolute/path/spendfuse.db"
    )
