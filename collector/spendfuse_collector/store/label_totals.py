"""The ledger's sums by labels, from which a new rule's accounts start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Connection, Select, func, literal, select, union_all

from spendfuse_collector.store.days import list_days
from spendfuse_collector.store.entries import NANOSECONDS, labels_from
from spendfuse_collector.store.rollups import DAILY_CUTS
from spendfuse_collector.store.tables.ledger import OTHER_LABELS, STANDARD_LABELS, calls, rollups

_FIGURES = ("nano_usd", "input_tokens", "output_tokens", "calls")
_DAY_SECONDS = 86_400
_PAGE_ROWS = 500  # on Postgres, the event loop does nothing else while a page is worked through


class LabelTotal(NamedTuple):
    group: tuple[str, ...]  # sums with the same key labels are in one group, which comes whole
    labels: Mapping[str, str]
    used_at: int  # epoch seconds
    amounts: Sequence[int]  # in the order of `BILLED_MEASURES`


def label_totals(
    conn: Connection,
    key_labels: Sequence[str],
    other_labels: Sequence[str],
    since: int,
    until: int | None,
    *,
    exact_times: bool,
) -> Iterator[LabelTotal]:
    """Without `exact_times`, whole days come from rollups, and `used_at` is their end."""
    first = [name for name in STANDARD_LABELS if name in key_labels]
    names = first + [name for name in STANDARD_LABELS if name in other_labels and name not in first]
    has_custom = not {*key_labels, *other_labels} <= set(STANDARD_LABELS)
    columns = [*names, OTHER_LABELS] if has_custom else names
    if exact_times:
        parts = [_single_calls(columns, since, until)]
    else:
        parts = _days_and_edges(conn, columns, since, until)
    rows = union_all(*parts).subquery()
    by = [rows.c[name] for name in columns]
    query = (
        select(*by, func.max(rows.c.used_ns), *(func.sum(rows.c[name]) for name in _FIGURES))
        .group_by(*by)
        .having(func.count() > 0)
        .order_by(*by[: len(first)])
    )
    blanks = ("",) * len(STANDARD_LABELS)
    for row in conn.execute(query.execution_options(yield_per=_PAGE_ROWS)):
        labels = {name: value for name, value in zip(names, row, strict=False) if value}
        if has_custom:
            labels |= labels_from((*blanks, row[len(names)]))
        used_ns, cost, tokens_in, tokens_out, requests = map(int, row[len(by) :])
        amounts = (cost, tokens_in + tokens_out, tokens_in, tokens_out, requests)
        yield LabelTotal(tuple(row[: len(first)]), labels, used_ns // NANOSECONDS, amounts)


def _days_and_edges(
    conn: Connection, columns: Sequence[str], since: int, until: int | None
) -> list[Select[Any]]:
    cut = next((cut for cut in DAILY_CUTS if set(columns) <= set(cut.columns)), None)
    whole = [
        day
        for day in list_days(conn, since, until)
        if since <= day.start and (until is None or day.end <= until)
    ]
    if cut is None or not whole:
        return [_single_calls(columns, since, until)]
    used_ns = (rollups.c.start + _DAY_SECONDS) * literal(NANOSECONDS, BigInteger)
    days = select(*(rollups.c[name] for name in (*columns, *_FIGURES)), used_ns.label("used_ns"))
    in_range = rollups.c.start.between(whole[0].start, whole[-1].start)
    return [
        _single_calls(columns, since, whole[0].start),
        days.where(rollups.c.cut == cut.number, in_range),
        _single_calls(columns, whole[-1].end, until),
    ]


def _single_calls(columns: Sequence[str], since: int, until: int | None) -> Select[Any]:
    ended = calls.c.ended_ns
    query = select(*(calls.c[name] for name in (*columns, *_FIGURES)), ended.label("used_ns"))
    query = query.where(calls.c.counted, ended >= since * NANOSECONDS)
    return query if until is None else query.where(ended < until * NANOSECONDS)
