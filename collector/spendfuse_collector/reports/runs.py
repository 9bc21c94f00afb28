"""The dearest runs, how the cost of runs is spread, and one run's calls.

A run belongs to the moment at which its first call ended.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from sqlalchemy import Connection

from spendfuse_collector.reports.spend import Filters, Totals, exact_values
from spendfuse_collector.store.entries import NANOSECONDS, Entry, labels_from, read_entries
from spendfuse_collector.store.runs import bin_bounds, count_by_bin, select_dearest, select_run
from spendfuse_collector.store.tables.ledger import LABEL_COLUMNS


class Run(NamedTuple):
    run_id: str
    started_ns: int
    first_ended_ns: int
    ended_ns: int
    labels: dict[str, str]  # without model, provider, stage and node, which vary within a run
    totals: Totals
    stopped_by: str | None  # the rule, or the cause where there was no rule


class CostBin(NamedTuple):
    low_nano_usd: int
    high_nano_usd: int  # exclusive
    runs: int


def dearest_runs(
    conn: Connection,
    since: float | None = None,
    until: float | None = None,
    *,
    where: Filters | None = None,
    limit: int = 100,
    offset: int = 0,
) -> list[Run]:
    """A filter on model, provider, stage or node finds the runs that have such a call."""
    return list(map(_run, select_dearest(conn, since, until, exact_values(where), limit, offset)))


def cost_distribution(
    conn: Connection,
    since: float | None = None,
    until: float | None = None,
    *,
    where: Filters | None = None,
) -> list[CostBin]:
    """Nine bins for each power of ten, cheapest first, without the empty ones."""
    counts = count_by_bin(conn, since, until, exact_values(where))
    return [CostBin(*bin_bounds(number), count) for number, count in counts]


def find_run(conn: Connection, run_id: str) -> Run | None:
    row = select_run(conn, run_id)
    return _run(row) if row else None


def run_calls(conn: Connection, run: Run, limit: int = 1000, offset: int = 0) -> list[Entry]:
    """In the order in which they ended."""
    since, until = run.first_ended_ns // NANOSECONDS, run.ended_ns // NANOSECONDS + 1
    return read_entries(conn, since, until, run_id=run.run_id, limit=limit, offset=offset)


def _run(row: Any) -> Run:
    values = row._mapping
    labels = labels_from([values.get(name, "") for name in LABEL_COLUMNS])
    totals = Totals._make(values[name] for name in Totals._fields)
    return Run(
        row.run_id, row.started_ns, row.first_ns, row.last_ns, labels, totals, row.stopped_by
    )
