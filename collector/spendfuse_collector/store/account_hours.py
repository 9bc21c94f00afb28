"""SQL for the hourly spend of the accounts that early warnings watch."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection, delete, select, tuple_, update

from spendfuse.rules.measures import Measure
from spendfuse.rules.model import Key
from spendfuse_collector.store.alerts import fingerprint
from spendfuse_collector.store.dialect import for_update, upsert
from spendfuse_collector.store.tables.alerts import account_hours

_ROW_KEY = account_hours.c.id, account_hours.c.hour
_PRUNE_STEP_ROWS = 5000


class Watched(NamedTuple):
    """An account, through all its windows."""

    rule: str
    key: Key
    measure: Measure


def add_to_hours(conn: Connection, amounts: Mapping[tuple[Watched, int], int]) -> None:
    rows = [
        (fingerprint(account), hour, json.dumps(account), amount, 0, 0.0)
        for (account, hour), amount in amounts.items()
    ]
    upsert(conn, account_hours, account_hours.c.keys(), sorted(rows), add=["amount"])


def take_unjudged(conn: Connection, since_hour: int, now: float, most: int) -> list[Watched]:
    """Accounts that have spent since they were last judged, those that waited longest first."""
    columns = account_hours.c
    grown = select(*_ROW_KEY).where(columns.hour >= since_hour)
    grown = grown.where(columns.amount > columns.judged_amount).order_by(columns.judged_at)
    taken = tuple_(*_ROW_KEY).in_(for_update(grown.limit(most), skip_locked=True))
    query = update(account_hours).where(taken).values(judged_amount=columns.amount, judged_at=now)
    return [
        Watched(rule, tuple(map(tuple, key)), measure)
        for rule, key, measure in map(
            json.loads, set(conn.scalars(query.returning(columns.account)))
        )
    ]


def read_hours(conn: Connection, account: Watched, hours: range) -> list[int]:
    query = select(account_hours.c.hour, account_hours.c.amount).where(
        account_hours.c.id == fingerprint(account),
        account_hours.c.hour.between(hours[0], hours[-1]),
    )
    amounts = dict(conn.execute(query).all())
    return [amounts.get(hour, 0) for hour in hours]


def prune_hours(conn: Connection, before_hour: int) -> bool:
    """Delete some old hours. True if there may be more."""
    old = select(*_ROW_KEY).where(account_hours.c.hour < before_hour).limit(_PRUNE_STEP_ROWS)
    doomed = tuple_(*_ROW_KEY).in_(for_update(old, skip_locked=True))
    return conn.execute(delete(account_hours).where(doomed)).rowcount == _PRUNE_STEP_ROWS
