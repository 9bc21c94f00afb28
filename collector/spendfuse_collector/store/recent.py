"""The last few minutes of the ledger, at a cost that doesn't grow with the traffic."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from spendfuse_collector.store.entries import NANOSECONDS, labels_from, to_nanoseconds
from spendfuse_collector.store.tables.ledger import STANDARD_LABELS, calls

_MOST_CALLS = 10_000


class Recent(NamedTuple):
    """The calls that have the same labels."""

    labels: dict[str, str]
    entries: int
    first_epoch_seconds: float
    amounts: tuple[int, int, int, int, int]  # in the order of `BILLED_MEASURES`


def recent_calls(conn: Connection, since: float, until: float) -> tuple[list[Recent], float]:
    """The newest calls of a span of time, and from when on they are all of them."""
    labels = (*STANDARD_LABELS, "other_labels")
    totals = ("nano_usd", "input_tokens", "output_tokens", "calls")
    newest = (
        select(*calls.c["ended_ns", *labels, *totals])
        .where(calls.c.ended_ns.between(to_nanoseconds(since), to_nanoseconds(until)))
        .where(calls.c.counted)
        .order_by(calls.c.ended_ns.desc())
        .limit(_MOST_CALLS)
        .subquery()
    )
    sums = (func.sum(newest.c[name]) for name in totals)
    query = select(func.count(), func.min(newest.c.ended_ns), *sums, *newest.c[labels])
    rows = []
    for row in conn.execute(query.group_by(*newest.c[labels])):
        entries, first_ns, cost, tokens_in, tokens_out, requests = map(int, row[:6])
        amounts = cost, tokens_in + tokens_out, tokens_in, tokens_out, requests
        rows.append(Recent(labels_from(row[6:]), entries, first_ns / NANOSECONDS, amounts))
    if sum(row.entries for row in rows) == _MOST_CALLS:
        since = min(row.first_epoch_seconds for row in rows)
    return rows, since
