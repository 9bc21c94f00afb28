"""Calls that are known to be missing from the ledger, so that reports can say so."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from spendfuse_collector.store.dialect import upsert
from spendfuse_collector.store.tables.ledger import losses


class Loss(NamedTuple):
    at: int
    service: str
    reason: str  # dropped: by a process that was out of room; lost: with a host
    calls: int | None  # None: not known


def record_loss(
    conn: Connection, id: str, at: float, service: str, reason: str, calls: int | None
) -> None:
    """Record a loss, or bring the one with this id up to date."""
    row = (id, int(at), service, reason, calls)
    upsert(conn, losses, losses.c.keys(), [row], replace=("at", "calls"))


def forget_loss(conn: Connection, id: str) -> None:
    """The calls have turned up after all."""
    conn.execute(losses.delete().where(losses.c.id == id))


def count_losses(conn: Connection) -> tuple[int, int]:
    """How many calls were dropped, and how many processes lost."""
    lost = func.count().filter(losses.c.reason == "lost")
    calls, processes = conn.execute(select(func.sum(losses.c.calls), lost)).one()
    return int(calls or 0), processes


def list_losses(
    conn: Connection, since: float | None = None, until: float | None = None
) -> list[Loss]:
    """The latest 100 in [since, until)."""
    query = select(*(losses.c[name] for name in Loss._fields))
    if since is not None:
        query = query.where(losses.c.at >= int(since))
    if until is not None:
        query = query.where(losses.c.at < int(until))
    return [Loss(*row) for row in conn.execute(query.order_by(losses.c.at.desc()).limit(100))]
