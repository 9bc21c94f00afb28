"""What Postgres and SQLite do differently: bulk writes, locks, the clock, wake-ups."""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any, TypeVar

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Dialect,
    Select,
    Table,
    Text,
    any_,
    cast,
    func,
    literal,
)
from sqlalchemy.dialects import postgresql, sqlite

CHANNEL = "spendfuse"
PENDING_TOPICS = "spendfuse.topics"

Rows = Sequence[Sequence[Any]]
_Select = TypeVar("_Select", bound=Select[Any])


def is_postgres(conn: Connection) -> bool:
    return conn.dialect.name == "postgresql"


def insert(conn: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_nothing`, `on_conflict_do_update` and `excluded`."""
    return postgresql.insert(table) if is_postgres(conn) else sqlite.insert(table)


def insert_new(
    conn: Connection,
    table: Table,
    columns: Sequence[str],
    rows: Rows,
    *,
    returning: Sequence[str] = (),
) -> list[Any]:
    """Insert the rows whose keys are new, in order, and return `returning` of those alone.

    Values go to the driver as they are (int, float, str, bytes, bool, None). Sort the rows by
    key, or concurrent writers deadlock.
    """
    return write_rows(conn, table, columns, rows, "DO NOTHING", returning)


def upsert(
    conn: Connection,
    table: Table,
    columns: Sequence[str],
    rows: Rows,
    *,
    add: Sequence[str] = (),
    replace: Sequence[str] = (),
    returning: Sequence[str] = (),
) -> list[Any]:
    """As `insert_new`, but where the key exists, add to some columns and replace others.

    No key may occur twice. Every row is locked and returned, in no promised order.
    """
    changes = [f'"{name}" = {table.name}."{name}" + excluded."{name}"' for name in add]
    changes += [f'"{name}" = excluded."{name}"' for name in replace]
    return write_rows(conn, table, columns, rows, f"DO UPDATE SET {', '.join(changes)}", returning)


def write_rows(
    conn: Connection,
    table: Table,
    columns: Sequence[str],
    rows: Rows,
    on_conflict: str,
    returning: Sequence[str] = (),
) -> list[Any]:
    """Insert many rows in few statements. `on_conflict` is SQL that starts with DO."""
    returned: list[Any] = []
    for count, parameters in _statements(conn, rows):
        sql = _insert_sql(conn.dialect, table, tuple(columns), count, on_conflict, tuple(returning))
        result = conn.exec_driver_sql(sql, parameters)
        if returning:
            returned += result.all()
    return returned


def _statements(conn: Connection, rows: Rows) -> Iterator[tuple[int, tuple[Any, ...]]]:
    if is_postgres(conn) and len(rows) > 1:
        # In a list, so that a tuple of tuples is not taken for several sets of parameters.
        yield 0, [tuple(zip(*rows, strict=True))]  # type: ignore[misc]
        return
    # Few sizes of statement, so that all stay prepared. `executemany` would hand over the GIL
    # at each row, and could return nothing.
    done = 0
    for size in (64, 16, 4, 1):
        while len(rows) - done >= size:
            yield size, tuple(chain.from_iterable(rows[done : done + size]))
            done += size


@cache
def _insert_sql(
    dialect: Dialect,
    table: Table,
    columns: tuple[str, ...],
    count: int,
    on_conflict: str,
    returning: tuple[str, ...],
) -> str:
    if dialect.name == "sqlite":
        source = "VALUES " + ",".join([f"({','.join('?' * len(columns))})"] * count)
    elif count:
        source = f"VALUES ({','.join(f'${n + 1}' for n in range(len(columns)))})"
    else:
        types = (table.c[name].type.compile(dialect).split(" COLLATE")[0] for name in columns)
        arrays = ",".join(f"${n}::{kind}[]" for n, kind in enumerate(types, 1))
        source = f"SELECT * FROM unnest({arrays})"
    key = _quoted([column.name for column in table.primary_key])
    sql = (
        f"INSERT INTO {table.name} ({_quoted(columns)}) {source} ON CONFLICT ({key}) {on_conflict}"
    )
    return f"{sql} RETURNING {_quoted(returning)}" if returning else sql


def _quoted(names: Sequence[str]) -> str:
    return ",".join(f'"{name}"' for name in names)


def is_among(
    conn: Connection, column: ColumnElement[Any], values: Sequence[Any]
) -> ColumnElement[bool]:
    """`column IN values`; on Postgres one prepared statement serves any number of them."""
    if is_postgres(conn):
        return column == any_(literal(list(values), postgresql.ARRAY(column.type)))
    return column.in_(values)


def present_values(conn: Connection, column: Column[int], values: Sequence[int]) -> list[int]:
    """Those of the integers that an indexed column holds."""
    parameter: object
    if not values:
        return []
    if is_postgres(conn):
        offered, parameter = "unnest($1::bigint[]) AS offered(value)", values
    else:
        offered, parameter = "json_each(?) AS offered", json.dumps(values)
    # LIMIT keeps it a look-up for each value, whatever the planner believes of the table's size.
    held = f"SELECT 1 FROM {column.table.name} WHERE {column.name} = offered.value LIMIT 1"
    sql = f"SELECT value FROM {offered} WHERE ({held}) IS NOT NULL"
    return list(conn.exec_driver_sql(sql, [(parameter,)]).scalars())


def json_field(conn: Connection, text: ColumnElement[str], name: str) -> ColumnElement[str]:
    """A string in a JSON object that is stored as text. The name holds no quote or backslash."""
    if is_postgres(conn):
        return func.json_extract_path_text(cast(text, postgresql.JSON), name, type_=Text)
    return func.json_extract(text, f'$."{name}"', type_=Text)


def for_update(query: _Select, *, skip_locked: bool = False) -> _Select:
    """Lock the selected rows. On SQLite a write transaction already has the database to itself."""
    return query.with_for_update(skip_locked=skip_locked)


def lock(conn: Connection, name: str, *, shared: bool = False) -> None:
    """Hold a named lock, across replicas, until the write transaction ends."""
    if is_postgres(conn):
        function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
        key = zlib.crc32(f"spendfuse.{name}".encode())
        conn.exec_driver_sql(f"SELECT {function}($1::bigint)", (key,))


def now_epoch_seconds(conn: Connection) -> float:
    """The database's clock, which all replicas share."""
    if is_postgres(conn):
        sql = "SELECT extract(epoch FROM clock_timestamp())::float8"
        return float(conn.exec_driver_sql(sql).scalar_one())
    return time.time()


def notify(conn: Connection, topic: str) -> None:
    """Wake those who wait for the topic, on every replica, once the transaction has committed."""
    topics = conn.info.setdefault(PENDING_TOPICS, set())
    if topic not in topics and is_postgres(conn):
        conn.exec_driver_sql("SELECT pg_notify($1, $2)", (CHANNEL, topic))
    topics.add(topic)
