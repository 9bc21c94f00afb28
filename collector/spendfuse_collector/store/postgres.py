"""Postgres, directly or through a pooler in transaction mode."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import asyncpg
from sqlalchemy import Connection, exc
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from spendfuse_collector.store.backend import T, Unavailable
from spendfuse_collector.store.dialect import CHANNEL

_CONNECT_SECONDS = 5
# A server that vanishes without a word would otherwise keep ingest waiting for many minutes.
_STATEMENT_SECONDS = 120
_POOL_SIZE = 8
# SQLSTATEs of connections, standbys, logins, deadlocks, resources, locks and shutdowns.
_PASSING_STATES = ("08", "25006", "25P03", "28", "40", "53", "55P03", "57", "58", "3D")
_DRIVER_FAULTS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError)
_SETTINGS = {
    "jit": "off",
    # A replica that is lost in mid-transaction must not keep its locks.
    "idle_in_transaction_session_timeout": "60s",
}
# Writes go by key. A plan that was prepared while a table was small would go on scanning it.
_WRITE_SETTINGS = {"enable_seqscan": "off", "lock_timeout": "30s"}
_READ_SETTINGS = {"work_mem": "32MB", "plan_cache_mode": "force_custom_plan"}


class Postgres:
    def __init__(self, dsn: str) -> None:
        self.description = "Postgres"
        self._dsn = dsn
        self._pooled = False
        self._engines: dict[bool, AsyncEngine] = {}

    async def open(self) -> None:
        try:
            connection = await self._connect()
            try:
                async with connection.transaction():
                    pid = await connection.fetchval("SELECT pg_backend_pid()")
            finally:
                await connection.close()
        except ValueError:
            # The driver's message may quote the password.
            raise Unavailable(
                "the database URL must look like postgres://user:password@host:5432/name, "
                "with any special characters in the password percent-encoded"
            ) from None
        except _DRIVER_FAULTS as error:
            raise _unavailable(error) from None
        # A pooler greets its clients with a process id of its own making.
        self._pooled = pid != connection.get_server_pid()
        self.description = "Postgres, through a pooler" if self._pooled else "Postgres"
        # Two pools, so that slow reports never keep a lease waiting.
        self._engines = {
            True: self._engine("READ COMMITTED", _WRITE_SETTINGS),
            False: self._engine("REPEATABLE READ", _READ_SETTINGS).execution_options(
                postgresql_readonly=True
            ),
        }

    async def _connect(self) -> Any:
        return await asyncpg.connect(self._dsn, timeout=_CONNECT_SECONDS, statement_cache_size=0)

    def _engine(self, isolation: str, settings: dict[str, str]) -> AsyncEngine:
        arguments: dict[str, Any] = {
            "dsn": self._dsn,
            "timeout": _CONNECT_SECONDS,
            "command_timeout": _STATEMENT_SECONDS,
        }
        if self._pooled:
            # The next transaction may get another server, which knows no statement or setting.
            arguments["statement_cache_size"] = arguments["prepared_statement_cache_size"] = 0
            arguments["prepared_statement_name_func"] = lambda: ""
        else:
            arguments["server_settings"] = _SETTINGS | settings
        return create_async_engine(
            "postgresql+asyncpg://",
            connect_args=arguments,
            isolation_level=isolation,
            pool_size=_POOL_SIZE,
            max_overflow=0,
            pool_timeout=10,
            pool_use_lifo=True,
            hide_parameters=True,
        )

    async def run(self, transaction: Callable[[Connection], T], *, writes: bool) -> T:
        try:
            async with self._engines[writes].connect() as conn:
                return await conn.run_sync(transaction)
        except exc.DBAPIError as error:
            state = getattr(error.orig, "sqlstate", None) or ""
            if error.connection_invalidated or state.startswith(_PASSING_STATES):
                raise _unavailable(error.orig) from error
            raise
        except (exc.TimeoutError, *_DRIVER_FAULTS) as error:
            raise _unavailable(error) from None

    async def listen(self, on_topic: Callable[[str], None]) -> None:
        # Through a pooler LISTEN hears nothing, and the timed re-reads have to do.
        while not self._pooled:
            with contextlib.suppress(*_DRIVER_FAULTS):
                connection = await self._connect()
                try:
                    await connection.add_listener(CHANNEL, lambda *event: on_topic(event[-1]))
                    while True:
                        await asyncio.sleep(2)
                        await connection.execute("SELECT 1", timeout=_CONNECT_SECONDS)
                finally:
                    connection.terminate()
            await asyncio.sleep(0.5)

    async def close(self) -> None:
        for engine in self._engines.values():
            await engine.dispose()


def _unavailable(error: BaseException | None) -> Unavailable:
    return Unavailable(f"can't use Postgres: {str(error) or 'no answer in time'}")
