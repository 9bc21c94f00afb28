"""Sums calls over a range of time, from the coarsest rollups that give the exact answer."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    FromClause,
    Select,
    Table,
    cast,
    func,
    literal_column,
    or_,
    select,
    union_all,
)

from spendfuse_collector.store.days import QUARTER_SECONDS, Day, list_days
from spendfuse_collector.store.dialect import json_field
from spendfuse_collector.store.entries import NANOSECONDS, to_nanoseconds
from spendfuse_collector.store.rollups import ARCHIVE, CUSTOM, DAILY_CUTS, QUARTERS, Cut
from spendfuse_collector.store.tables.ledger import (
    OTHER_LABELS,
    STANDARD_LABELS,
    TOTALS,
    calls,
    rollups,
)

_MOST_ROWS = 250_000
_MOST_STRETCHES = 50  # past this, gaps are read too: SQLite joins at most 500 selects

Where = Mapping[str, Sequence[str]]
# A table, the rows to take from it, and whether they are added or subtracted.
_Part = tuple[Table, list[ColumnElement[bool]], int]
_Stretch = tuple[float, float, int]


def sum_calls(
    conn: Connection,
    by: Sequence[str],
    where: Where,
    since: float | None,
    until: float | None,
    period_start: Callable[[float], int] | None = None,
    limit: int | None = None,
) -> Sequence[Any]:
    """Rows of the labels in `by`, then `TOTALS`. With a `limit`, the dearest.

    With `period_start` each row begins with a moment in its period, and a period may have several.
    Raises ValueError rather than fill the memory.
    """
    columns = {label_column(name) for name in (*by, *where)}
    days = list_days(conn, since, until)
    if where and not _cut_for(columns):
        days = _days_with(conn, days, where)
    if not days:
        return []
    since, until = (
        max(since or 0, days[0].start),
        days[-1].end if until is None else min(until, days[-1].end),
    )
    selects = [
        _select(conn, part, by, where, timed=period_start is not None)
        for part in _plan(days, columns, since, until, period_start)
    ]
    if not selects:
        return []
    rows = union_all(*selects).subquery()
    keys = list(rows.c)[: -len(TOTALS)]
    sums = {name: func.sum(rows.c[name]) for name in TOTALS}
    query = select(*keys, *(cast(total, BigInteger) for total in sums.values())).group_by(*keys)
    # Subtraction, and twins that were taken back, leave groups with nothing in them.
    query = query.having(or_(*(total != 0 for total in sums.values())))
    if limit is not None:
        query = query.order_by(sums["nano_usd"].desc(), sums["calls"].desc(), *keys)
    found = conn.execute(query.limit(min(limit or _MOST_ROWS + 1, _MOST_ROWS + 1))).all()
    if len(found) > _MOST_ROWS:
        raise ValueError(
            f"that is over {_MOST_ROWS:,} rows; ask for fewer labels, a shorter time, "
            "or a `limit` with no period"
        )
    return found


def _cut_for(columns: set[str]) -> Cut | None:
    return next((cut for cut in DAILY_CUTS if columns.issubset(cut.columns)), None)


def _days_with(conn: Connection, days: list[Day], where: Where) -> list[Day]:
    """Spare a scan the days with no such call: a session is over in a day or two."""
    cut = _cut_for(set(map(label_column, where)))
    if cut is None:
        return days
    of_days = (rollups.c.cut == cut.number, rollups.c.start.in_([day.start for day in days]))
    query = select(rollups.c.start).where(*of_days, *label_conditions(conn, rollups, where))
    starts = set(conn.scalars(query.distinct()))
    return [day for day in days if day.start in starts]


def _plan(
    days: list[Day],
    columns: set[str],
    since: float,
    until: float,
    period_start: Callable[[float], int] | None,
) -> Iterator[_Part]:
    cut = _cut_for(columns)
    whole: list[int] = []
    stretches: list[_Stretch] = []
    now = time.time()
    for day in days:
        start, end = max(day.start, since), min(day.end, until)
        in_one_period = not period_start or period_start(day.start) == period_start(day.end - 1)
        outside_seconds = start - day.start + max(min(day.end, now) - end, 0)
        if cut and in_one_period and outside_seconds <= max(min(end, now) - start, 0):
            # Most of the day is wanted: it is quicker to take all of it, less the rest.
            whole.append(day.start)
            stretches += [(day.start, start, -1), (end, day.end, -1)]
        elif _continues(stretches, start):
            stretches[-1] = (stretches[-1][0], end, 1)
        else:
            stretches.append((start, end, 1))
    if cut and whole:
        yield rollups, [rollups.c.cut == cut.number, rollups.c.start.in_(whole)], 1
    pruned = any(day.pruned for day in days)
    for start, end, sign in stretches:
        first, last = _next_quarter(start), int(end // QUARTER_SECONDS) * QUARTER_SECONDS
        if first < last and columns.issubset(QUARTERS.columns):
            yield _quarters(QUARTERS, first, last, sign)
            yield from _single_calls(start, first, sign, pruned)
            yield from _single_calls(last, end, sign, pruned)
        else:
            yield from _single_calls(start, end, sign, pruned)


def _continues(stretches: list[_Stretch], start: float) -> bool:
    if not stretches or stretches[-1][2] < 0:
        return False
    return stretches[-1][1] == start or len(stretches) > _MOST_STRETCHES


def _next_quarter(at: float) -> int:
    return math.ceil(at / QUARTER_SECONDS) * QUARTER_SECONDS


def _quarters(cut: Cut, start: int, end: int, sign: int) -> _Part:
    column = rollups.c.start
    return rollups, [rollups.c.cut == cut.number, column >= start, column < end], sign


def _single_calls(start: float, end: float, sign: int, pruned: bool) -> Iterator[_Part]:
    if start < end:
        ended = calls.c.ended_ns
        in_range = [ended >= to_nanoseconds(start), ended < to_nanoseconds(end)]
        yield calls, [*in_range, calls.c.counted], sign
        if pruned:
            yield _quarters(ARCHIVE, _next_quarter(start), _next_quarter(end), sign)


def _select(
    conn: Connection, part: _Part, by: Sequence[str], where: Where, *, timed: bool
) -> Select[Any]:
    table, conditions, sign = part
    keys: list[ColumnElement[Any]] = [label_value(conn, table, name) for name in by]
    if timed and table is calls:
        quarter_ns = literal_column(str(QUARTER_SECONDS * NANOSECONDS), BigInteger)
        keys.insert(0, calls.c.ended_ns // quarter_ns * QUARTER_SECONDS)
    elif timed:
        keys.insert(0, rollups.c.start)
    return select(
        *(key.label(f"key_{index}") for index, key in enumerate(keys)),
        *((table.c[name] if sign > 0 else -table.c[name]).label(name) for name in TOTALS),
    ).where(*conditions, *label_conditions(conn, table, where))


def label_column(name: str) -> str:
    return name if name in STANDARD_LABELS else OTHER_LABELS


def label_value(conn: Connection, table: FromClause, name: str) -> ColumnElement[str]:
    if name in STANDARD_LABELS:
        return table.c[name]
    return func.coalesce(json_field(conn, func.nullif(table.c[OTHER_LABELS], ""), name), "")


def label_conditions(conn: Connection, table: Table, where: Where) -> list[ColumnElement[bool]]:
    conditions: list[ColumnElement[bool]] = []
    for name, values in where.items():
        if name in STANDARD_LABELS:
            conditions.append(table.c[name].in_(values))
        else:
            # Comparing text is quicker than parsing it in each row, and one cut has every text.
            custom = rollups.alias()
            wanted = (custom.c.cut == CUSTOM.number, label_value(conn, custom, name).in_(values))
            conditions.append(
                table.c[OTHER_LABELS].in_(select(custom.c[OTHER_LABELS]).where(*wanted))
            )
    return conditions


def has_label(conn: Connection, name: str) -> bool:
    """Whether any call has had this label, which is not a standard one."""
    found = [rollups.c.cut == CUSTOM.number, label_value(conn, rollups, name) != ""]
    return conn.execute(select(rollups.c.cut).where(*found).limit(1)).first() is not None


def recent_labels(conn: Connection) -> set[str]:
    """The names of the labels that recent calls have had, apart from the standard ones."""
    query = select(rollups.c[OTHER_LABELS]).where(rollups.c.cut == CUSTOM.number)
    texts = set(conn.scalars(query.order_by(rollups.c.start.desc()).limit(2000)))
    return {name for text in texts if text for name in json.loads(text)}
