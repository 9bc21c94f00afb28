"""SQLite: one writer thread, and readers beside it."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sqlalchemy import Connection, Engine, QueuePool, create_engine, exc

from spendfuse_collector.store.backend import T, Unavailable

_READERS = 4
_BUSY_SECONDS = 10
_PASSING_FAULTS = ("BUSY", "LOCKED", "FULL", "IOERR", "CANTOPEN", "READONLY", "NOMEM", "PROTOCOL")


class Sqlite:
    def __init__(self, path: Path) -> None:
        self.description = f"SQLite at {path}"
        self._path = path
        self._writer = ThreadPoolExecutor(1, "spendfuse-writer")
        self._readers = ThreadPoolExecutor(_READERS, "spendfuse-reader")
        self._writes = self._engine(
            1, "synchronous=FULL", "cache_size=-24000", "wal_autocheckpoint=8000"
        )
        self._reads = self._engine(_READERS, "query_only=ON", "cache_size=-2000")

    def _engine(self, size: int, *pragmas: str) -> Engine:
        def connect() -> sqlite3.Connection:
            connection = sqlite3.connect(
                self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            for pragma in pragmas:
                connection.execute(f"PRAGMA {pragma}")
            return connection

        return create_engine(
            "sqlite://",
            creator=connect,
            poolclass=QueuePool,
            pool_size=size,
            pool_use_lifo=True,
            hide_parameters=True,
        )

    async def open(self) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(self._writer, self._prepare_file)
        except (OSError, sqlite3.Error) as error:
            raise Unavailable(f"can't open {self.description}: {error}") from None

    def _prepare_file(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._path.exists():
            self._path.touch(mode=0o600)
        deadline = time.monotonic() + _BUSY_SECONDS
        with contextlib.closing(sqlite3.connect(self._path, timeout=_BUSY_SECONDS)) as connection:
            while True:
                try:
                    connection.execute("PRAGMA journal_mode=WAL")
                    return
                except sqlite3.OperationalError as error:
                    # Of two processes that both switch modes, one is refused without waiting.
                    if "BUSY" not in error.sqlite_errorname or time.monotonic() > deadline:
                        raise
                    time.sleep(0.02)

    async def run(self, transaction: Callable[[Connection], T], *, writes: bool) -> T:
        def in_thread() -> T:
            with (self._writes if writes else self._reads).connect() as conn:
                conn.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                return transaction(conn)

        threads = self._writer if writes else self._readers
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, in_thread)
        except exc.OperationalError as error:
            name = getattr(error.orig, "sqlite_errorname", "")
            if any(fault in name for fault in _PASSING_FAULTS):
                raise Unavailable(f"{self.description}: {error.orig}") from None
            raise

    async def listen(self, on_topic: Callable[[str], None]) -> None:
        """Nothing to hear: what another process writes is found by the timed re-reads."""

    async def close(self) -> None:
        for threads, engine in ((self._readers, self._reads), (self._writer, self._writes)):
            await asyncio.to_thread(threads.shutdown)
            engine.dispose()
