"""SQL for alerts, marks, tallies and silences."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, select, text, update

from spendfuse_collector.store.dialect import (
    for_update,
    insert_new,
    is_among,
    now_epoch_seconds,
    upsert,
)
from spendfuse_collector.store.tables.alerts import (
    alert_marks,
    alert_tallies,
    alerts,
    outbox,
    silences,
)

KEEP_SECONDS = 90 * 86_400
_PRUNE_STEP_ROWS = 2000


class AlertRow(NamedTuple):
    id: str
    at: float
    kind: str
    rule: str | None
    event: str
    routed: bool


class SilenceRow(NamedTuple):
    id: str
    receiver: str
    rule: str
    key: str
    until: float
    origin: str


def fingerprint(*parts: object) -> str:
    """A short key for values of any length."""
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=12).hexdigest()


def insert_alerts(conn: Connection, rows: Sequence[AlertRow]) -> None:
    insert_new(conn, alerts, AlertRow._fields, rows)


def alerts_by_id(conn: Connection, ids: Sequence[str]) -> list[AlertRow]:
    query = select(alerts).where(is_among(conn, alerts.c.id, ids)).order_by(alerts.c.id)
    return [AlertRow(*row) for row in conn.execute(query)]


def newest_alerts(
    conn: Connection, limit: int, offset: int, rule: str | None, kind: str | None
) -> list[AlertRow]:
    query = select(alerts).order_by(alerts.c.id.desc()).limit(limit).offset(offset)
    if rule is not None:
        query = query.where(alerts.c.rule == rule)
    if kind is not None:
        query = query.where(alerts.c.kind == kind)
    return [AlertRow(*row) for row in conn.execute(query)]


def count_alerts(conn: Connection, since: float, until: float) -> int:
    within = alerts.c.at >= since, alerts.c.at < until, alerts.c.kind != "digest"
    return conn.execute(select(func.count()).select_from(alerts).where(*within)).scalar_one()


def has_unrouted(conn: Connection, since: float) -> bool:
    query = select(alerts.c.id).where(text("NOT routed"), alerts.c.at >= since).limit(1)
    return conn.execute(query).first() is not None


def take_unrouted(conn: Connection, since: float) -> list[AlertRow]:
    unrouted = select(alerts.c.id).where(text("NOT routed"), alerts.c.at >= since)
    taken = alerts.c.id.in_(for_update(unrouted, skip_locked=True))
    query = update(alerts).where(taken).values(routed=True).returning(*alerts.c)
    return [AlertRow(*row) for row in conn.execute(query)]


def set_marks(conn: Connection, expiry_by_mark: Mapping[str, float]) -> set[str]:
    """Set the marks, and return those that nobody had set before."""
    rows = sorted(expiry_by_mark.items())
    new = insert_new(conn, alert_marks, ("id", "expires_at"), rows, returning=["id"])
    return {row[0] for row in new}


def present_marks(conn: Connection, marks: Sequence[str]) -> set[str]:
    query = select(alert_marks.c.id).where(is_among(conn, alert_marks.c.id, marks))
    return set(conn.scalars(query))


def lock_tallies(conn: Connection, ids: Sequence[str]) -> list[tuple[str, str | None, float]]:
    """(id, untold, quiet_until) of each; a new one is empty and has never been told."""
    columns = alert_tallies.c.keys()
    rows = [(id, None, 0.0) for id in sorted(ids)]
    return upsert(conn, alert_tallies, columns, rows, add=["quiet_until"], returning=columns)


def save_tallies(conn: Connection, rows: Sequence[tuple[str, str | None, float]]) -> None:
    upsert(conn, alert_tallies, alert_tallies.c.keys(), rows, replace=["untold", "quiet_until"])


def due_tallies(conn: Connection, now: float) -> list[str]:
    due = alert_tallies.c.untold.is_not(None), alert_tallies.c.quiet_until <= now
    return list(conn.scalars(select(alert_tallies.c.id).where(*due).limit(1000)))


def save_silence(conn: Connection, row: SilenceRow) -> None:
    upsert(conn, silences, SilenceRow._fields, [row], replace=["until", "origin"])


def silences_in_force(conn: Connection, now: float) -> list[SilenceRow]:
    query = select(silences).where(silences.c.until > now).order_by(silences.c.until)
    return [SilenceRow(*row) for row in conn.execute(query)]


def delete_silence(conn: Connection, id: str) -> None:
    conn.execute(delete(silences).where(silences.c.id == id))


def prune_step(conn: Connection) -> bool:
    """Delete some of what is too old. True if there may be more."""
    now = now_epoch_seconds(conn)
    cutoff = now - KEEP_SECONDS
    old = select(alerts.c.id).where(alerts.c.at < cutoff).limit(_PRUNE_STEP_ROWS)
    ids = list(conn.scalars(for_update(old, skip_locked=True)))
    conn.execute(delete(outbox).where(is_among(conn, outbox.c.alert_id, ids)))
    deleted = [conn.execute(delete(alerts).where(is_among(conn, alerts.c.id, ids))).rowcount]
    for table, expired in (
        (alert_marks, alert_marks.c.expires_at < now),
        (alert_tallies, alert_tallies.c.quiet_until < cutoff),
        (silences, silences.c.until < now),
    ):
        step = select(table.c.id).where(expired).limit(_PRUNE_STEP_ROWS)
        doomed = table.c.id.in_(for_update(step, skip_locked=True))
        deleted.append(conn.execute(delete(table).where(doomed)).rowcount)
    return _PRUNE_STEP_ROWS in deleted
