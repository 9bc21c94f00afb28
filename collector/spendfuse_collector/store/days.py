"""The days that daily rollups cover.

A day is opened in the rules' time zone, so that reports by day read whole rows. Days never
overlap: after a change of zone a new one is cut short by its neighbours, and totals stay right.
"""

from __future__ import annotations

import time
from bisect import bisect_right
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, select

from spendfuse.rules.windows import window_bounds
from spendfuse_collector.store.dialect import lock
from spendfuse_collector.store.tables.ledger import days

QUARTER_SECONDS = 900  # every zone's hours and days start on one

_QUARTER_NS = QUARTER_SECONDS * 10**9
_REMEMBERED = "spendfuse.day"
_OPENED_IN = "spendfuse.day opened in"


class Day(NamedTuple):
    start: int
    end: int
    opened_at: int
    pruned: bool  # retention has begun to remove its calls


def quarter_of(at_ns: int) -> int:
    """The start, in epoch seconds, of the quarter of an hour that holds a moment."""
    return at_ns // _QUARTER_NS * QUARTER_SECONDS


def list_days(conn: Connection, since: float | None, until: float | None) -> list[Day]:
    """Those that overlap [since, until), in order."""
    query = select(days).order_by(days.c.start)
    if since is not None:
        query = query.where(days.c.end > int(since))
    if until is not None:
        query = query.where(days.c.start <= int(until))
    return [Day(*row) for row in conn.execute(query) if until is None or row.start < until]


def open_days(conn: Connection, quarters: Collection[int], timezone: str) -> dict[int, Day]:
    """The day of each quarter of an hour, opening those that are new."""
    first, last, now = min(quarters), max(quarters), int(time.time())
    # A day that is not over can't have been pruned.
    today: Day | None = conn.info.get(_REMEMBERED)
    if today and today.start <= first and max(last, now) < today.end:
        return dict.fromkeys(quarters, today)
    known = list_days(conn, first, last + 1)
    if None not in (found := {at: _day_at(known, at) for at in quarters}).values():
        # One that was only just opened may be this transaction's own, and yet be rolled back.
        if conn.info.get(_OPENED_IN) is not conn.get_transaction():
            conn.info[_REMEMBERED] = known[-1]
        return {at: day for at, day in found.items() if day}
    lock(conn, "days")
    conn.info[_OPENED_IN] = conn.get_transaction()
    known = list_days(conn, None, None)
    return {at: _day_at(known, at) or _open(conn, known, at, timezone, now) for at in quarters}


def _day_at(known: list[Day], at: int) -> Day | None:
    index = bisect_right(known, at, key=lambda day: day.start)
    return known[index - 1] if index and at < known[index - 1].end else None


def _open(conn: Connection, known: list[Day], at: int, timezone: str, now: int) -> Day:
    start, end = window_bounds("day", timezone, at)
    index = bisect_right(known, at, key=lambda day: day.start)
    if index:
        start = max(start, known[index - 1].end)
    if index < len(known):
        end = min(end, known[index].start)
    day = Day(start, end, now, False)
    conn.execute(days.insert(), day._asdict())
    known.insert(index, day)
    return day
