"""Removes old calls, a few at a time, and leaves their totals in the archive."""

from __future__ import annotations

from sqlalchemy import ColumnElement, Connection, func, select, tuple_

from spendfuse_collector.store.entries import (
    NANOSECONDS,
    from_row,
    lock_ledger,
)
from spendfuse_collector.store.rollups import ARCHIVE, Counted, add_to_rollups
from spendfuse_collector.store.runs import BINS
from spendfuse_collector.store.tables.ledger import calls, days, runs


def prune_step(conn: Connection, ended_before: int, opened_before: int, limit: int) -> int:
    """Remove up to `limit` calls or runs of the days that are due, and say how many."""
    due = (days.c.end <= ended_before, days.c.opened_at <= opened_before)
    day_of_call = calls.c.ended_ns.between(_ns(days.c.start), _ns(days.c.end) - 1)
    has_calls = select(calls.c.ended_ns).where(day_of_call).limit(1).scalar_subquery().is_not(None)
    day = conn.execute(select(days).where(*due, has_calls).order_by(days.c.start).limit(1)).first()
    lock_ledger(conn, alone=True)
    if day is None:
        oldest_ns = conn.scalar(select(func.min(calls.c.ended_ns)))
        return _prune_runs(conn, min(oldest_ns or 2**62, ended_before * NANOSECONDS), limit)
    # From here on ingest refuses the day's spans: it could not tell a second copy from a first.
    conn.execute(days.update().where(days.c.start == day.start).values(pruned=True))
    key = calls.primary_key.columns
    in_day = calls.c.ended_ns.between(day.start * NANOSECONDS, day.end * NANOSECONDS - 1)
    batch = select(*key).where(in_day).order_by(*key).limit(limit)
    removed = conn.execute(calls.delete().where(tuple_(*key).in_(batch)).returning(calls)).all()
    counted = [Counted.of(entry, day.start) for entry in map(from_row, removed) if entry.counted]
    add_to_rollups(conn, counted, cuts=[ARCHIVE])
    return len(removed)


def _ns(seconds: ColumnElement[int]) -> ColumnElement[int]:
    return seconds * NANOSECONDS


def _prune_runs(conn: Connection, before_ns: int, limit: int) -> int:
    over = (runs.c.cost_bin.in_(BINS), runs.c.first_ns < before_ns, runs.c.last_ns < before_ns)
    batch = select(runs.c.run_id).where(*over).limit(limit)
    return conn.execute(runs.delete().where(runs.c.run_id.in_(batch))).rowcount
