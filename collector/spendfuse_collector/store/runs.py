"""Running totals of each run, kept as long as its calls are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, literal_column, select

from spendfuse_collector.store.dialect import is_postgres, write_rows
from spendfuse_collector.store.entries import Entry, to_nanoseconds
from spendfuse_collector.store.rollups import Counted, unpack
from spendfuse_collector.store.tables.ledger import (
    LABEL_COLUMNS,
    RUN_LABEL_COLUMNS,
    TOTALS,
    calls,
    runs,
)
from spendfuse_collector.store.totals import Where, label_column, label_conditions

# A bin is the number of digits of the cost, then its first digit: 10 for 0, 81 for $0.015.
BINS = range(10, 200)

_COLUMNS = tuple(runs.c.keys())
_COST = TOTALS.index("nano_usd")
_run_labels = itemgetter(*map(LABEL_COLUMNS.index, RUN_LABEL_COLUMNS))


def cost_bin(nano_usd: int) -> int:
    digits = str(abs(nano_usd))
    return len(digits) * 10 + int(digits[0])


def bin_bounds(number: int) -> tuple[int, int]:
    digits, first = divmod(number, 10)
    return first * 10 ** (digits - 1), (first + 1) * 10 ** (digits - 1)


def add_to_runs(
    conn: Connection, entries: Sequence[Entry], counted: Sequence[Counted], *, sign: int = 1
) -> None:
    """Add the entries, which are in order of time, or with `sign=-1` take them back."""
    sums: dict[str, list[Any]] = {}
    for entry, (_, _, labels, packed) in zip(entries, counted, strict=True):
        stopped_by = entry.outcome in ("refused", "cut") and (entry.rule or entry.cause)
        if run := sums.get(entry.run_id):
            run[1] = entry.ended_ns
            run[2] = min(run[2], entry.started_ns)
            run[3] += packed
            run[5] = run[5] or stopped_by
        else:
            ended_ns = entry.ended_ns
            sums[entry.run_id] = [ended_ns, ended_ns, entry.started_ns, packed, labels, stopped_by]
    rows = []
    for run_id, (first_ns, last_ns, started_ns, packed, labels, stopped_by) in sorted(sums.items()):
        figures = unpack(packed, sign)
        head = (run_id, first_ns, last_ns, started_ns, cost_bin(figures[_COST]))
        rows.append((*head, *figures, *_run_labels(labels), stopped_by or None))
    write_rows(conn, runs, _COLUMNS, rows, _merge_sql(is_postgres(conn)))


@cache
def _merge_sql(postgres: bool) -> str:
    least, greatest = ("least", "greatest") if postgres else ("min", "max")
    digits = "CAST(runs.nano_usd + excluded.nano_usd AS TEXT)"
    merged = {
        "first_ns": f"{least}(runs.first_ns, excluded.first_ns)",
        "last_ns": f"{greatest}(runs.last_ns, excluded.last_ns)",
        "started_ns": f"{least}(runs.started_ns, excluded.started_ns)",
        "cost_bin": f"length({digits}) * 10 + CAST(substr({digits}, 1, 1) AS INTEGER)",
        "stopped_by": "coalesce(runs.stopped_by, excluded.stopped_by)",
        **{name: f"runs.{name} + excluded.{name}" for name in TOTALS},
        **{n: f"""coalesce(nullif(runs."{n}", ''), excluded."{n}")""" for n in RUN_LABEL_COLUMNS},
    }
    return "DO UPDATE SET " + ", ".join(f'"{name}" = {sql}' for name, sql in merged.items())


def select_run(conn: Connection, run_id: str) -> Any:
    return conn.execute(select(runs).where(runs.c.run_id == run_id)).first()


def select_dearest(
    conn: Connection,
    since: float | None,
    until: float | None,
    where: Where,
    limit: int,
    offset: int,
) -> Iterable[Any]:
    query = select(runs).where(*_conditions(conn, since, until, where))
    order = (_bin(where).desc(), runs.c.nano_usd.desc(), runs.c.first_ns.desc(), runs.c.run_id)
    return conn.execute(query.order_by(*order).limit(limit).offset(offset))


def count_by_bin(
    conn: Connection, since: float | None, until: float | None, where: Where
) -> Iterable[Any]:
    cost_bin = _bin(where)
    query = select(cost_bin, func.count()).where(*_conditions(conn, since, until, where))
    return conn.execute(query.group_by(cost_bin).order_by(cost_bin))


def _bin(where: Where) -> ColumnElement[int]:
    """With a filter, hidden from the planner: a scan is far quicker than a seek for each run."""
    return runs.c.cost_bin + literal_column("0") if where else runs.c.cost_bin


def _conditions(
    conn: Connection, since: float | None, until: float | None, where: Where
) -> list[ColumnElement[bool]]:
    since_ns = 0 if since is None else to_nanoseconds(since)
    conditions = [runs.c.first_ns >= since_ns]
    if not where:
        # Naming every bin lets the index's second column, the time, be used.
        conditions.append(runs.c.cost_bin.in_(BINS))
    if until is not None:
        conditions.append(runs.c.first_ns < to_nanoseconds(until))
    of_run = {name: v for name, v in where.items() if label_column(name) in RUN_LABEL_COLUMNS}
    if of_calls := {name: values for name, values in where.items() if name not in of_run}:
        matching = (calls.c.ended_ns >= since_ns, *label_conditions(conn, calls, of_calls))
        conditions.append(runs.c.run_id.in_(select(calls.c.run_id).where(*matching)))
    return conditions + label_conditions(conn, runs, of_run)
