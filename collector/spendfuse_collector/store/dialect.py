"""What Postgres and SQLite do differently: bulk writes, locks, the clock, wake-ups."""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain
from typing import Any, TypeVar

from pydantic_core import to_json
from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Select,
    Table,
    Text,
    any_,
    cast,
    func,
    literal,
    make_url,
)
from sqlalchemy.dialects import postgresql, sqlite

CHANNEL = "spendfuse"
PENDING_TOPICS = "spendfuse.topics"

_POSTGRES = make_url("postgresql+asyncpg://").get_dialect()()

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
    for source, parameters in _sources(conn, table, tuple(columns), rows):
        sql = _insert_sql(table, tuple(columns), source, on_conflict, tuple(returning))
        result = conn.exec_driver_sql(sql, parameters)
        if returning:
            returned += result.all()
    return returned


def _sources(
    conn: Connection, table: Table, columns: tuple[str, ...], rows: Rows
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """SQL that gives some of the rows, with its parameters."""
    if not is_postgres(conn):
        # Few sizes of statement, so that all stay prepared. `executemany` would hand over the
        # GIL at each row, and could return nothing.
        done = 0
        for size in (64, 16, 4, 1):
            while len(rows) - done >= size:
                values = tuple(chain.from_iterable(rows[done : done + size]))
                yield _values_sql(len(columns), size), values
                done += size
    elif rows:
        # A JSON array for each column, which costs a third of what the driver's own arrays do.
        # About half the columns have one value throughout, and send just that; though not for a
        # few rows, where each chance likeness would make a new statement.
        arrays, count = list(zip(*rows, strict=True)), len(rows)
        same = tuple((count == 1 or count >= 64) and a.count(a[0]) == count for a in arrays)
        values = tuple(
            array[0] if is_same else to_json(array, bytes_mode="hex").decode()
            for array, is_same in zip(arrays, same, strict=True)
        )
        yield _columns_sql(table, columns, same), values


@cache
def _values_sql(width: int, count: int) -> str:
    return "VALUES " + ",".join([f"({','.join('?' * width)})"] * count)


@lru_cache(256)
def _columns_sql(table: Table, columns: tuple[str, ...], same: tuple[bool, ...]) -> str:
    selected, arrays, names = [], [], []
    for number, (column, is_same) in enumerate(zip(columns, same, strict=True), 1):
        kind = table.c[column].type.compile(_POSTGRES).partition(" COLLATE")[0]
        if is_same:
            selected.append(f"${number}::{kind}")
        else:
            selected.append(
                f"decode(c{number}, 'hex')" if kind == "BYTEA" else f"c{number}::{kind}"
            )
            arrays.append(f"json_array_elements_text(${number}::text::json)")
            names.append(f"c{number}")
    source = f" FROM ROWS FROM ({','.join(arrays)}) AS given({','.join(names)})" if arrays else ""
    return f"SELECT {','.join(selected)}{source}"


@lru_cache(512)
def _insert_sql(
    table: Table, columns: tuple[str, ...], source: str, action: str, returning: tuple[str, ...]
) -> str:
    key = _quoted([column.name for column in table.primary_key])
    sql = f"INSERT INTO {table.name} ({_quoted(columns)}) {source} ON CONFLICT ({key}) {action}"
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


def present_values(conn: Connection, offers: Sequence[tuple[Column[int], list[int]]]) -> set[int]:
    """Those of the integers that the indexed column beside them holds."""
    selects, parameters = [], []
    for number, (column, values) in enumerate(offers, 1):
        array = to_json(values).decode()
        if is_postgres(conn):
            given = f"unnest(${number}::text::bigint[]) AS given(value)"
            parameters.append(f"{{{array[1:-1]}}}")
        else:
            given = "json_each(?) AS given"
            parameters.append(array)
        # LIMIT keeps it a look-up for each value, whatever the planner believes of the table.
        held = f"SELECT 1 FROM {column.table.name} WHERE {column.name} = given.value LIMIT 1"
        selects.append(f"SELECT value FROM {given} WHERE ({held}) IS NOT NULL")
    return set(conn.exec_driver_sql(" UNION ALL ".join(selects), tuple(parameters)).scalars())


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
