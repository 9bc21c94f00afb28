"""SQL for the outbox: what each receiver has yet to be sent, and whose turn it is to send."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from sqlalchemy import Connection, func, select, update

from spendfuse_collector.store.dialect import for_update, insert_new, is_among, upsert
from spendfuse_collector.store.tables.alerts import outbox, receiver_turns

State = Literal["pending", "sent", "failed", "silenced"]

_MOST_PENDING_AT_ONCE = 10_000


class OutboxRow(NamedTuple):
    alert_id: str
    receiver: str
    at: float
    topic: str
    subject: str
    mutable: bool
    state: State = "pending"
    attempts: int = 0
    error: str | None = None
    tried_at: float = 0.0


class Turn(NamedTuple):
    receiver: str
    ready_at: float = 0.0
    claimed_until: float = 0.0
    failures: int = 0


def enqueue(conn: Connection, rows: Sequence[OutboxRow]) -> None:
    insert_new(conn, outbox, OutboxRow._fields, sorted(rows))


def has_pending(conn: Connection, receiver: str) -> bool:
    waiting = outbox.c.state == "pending", outbox.c.receiver == receiver
    return conn.execute(select(outbox.c.alert_id).where(*waiting).limit(1)).first() is not None


def pending(conn: Connection, receiver: str) -> list[OutboxRow]:
    """The oldest first."""
    query = select(outbox).where(outbox.c.state == "pending", outbox.c.receiver == receiver)
    query = query.order_by(outbox.c.alert_id).limit(_MOST_PENDING_AT_ONCE)
    return [OutboxRow(*row) for row in conn.execute(query)]


def sent_since(conn: Connection, receiver: str, since: float) -> list[OutboxRow]:
    query = select(outbox).where(
        outbox.c.state == "sent", outbox.c.receiver == receiver, outbox.c.tried_at > since
    )
    return [OutboxRow(*row) for row in conn.execute(query)]


def deliveries_of(conn: Connection, alert_ids: Sequence[str]) -> list[OutboxRow]:
    query = select(outbox).where(is_among(conn, outbox.c.alert_id, alert_ids))
    return [OutboxRow(*row) for row in conn.execute(query.order_by(outbox.c.receiver))]


def count_by_receiver(conn: Connection, state: State, since: float = 0) -> dict[str, int]:
    query = select(outbox.c.receiver, func.count()).group_by(outbox.c.receiver)
    query = query.where(outbox.c.state == state, outbox.c.tried_at >= since)
    return dict(conn.execute(query).all())


def set_state(
    conn: Connection,
    receiver: str,
    alert_ids: Sequence[str],
    state: State,
    now: float,
    error: str | None = None,
) -> None:
    chosen = outbox.c.receiver == receiver, is_among(conn, outbox.c.alert_id, alert_ids)
    attempts = outbox.c.attempts + (0 if state == "silenced" else 1)
    query = update(outbox).where(*chosen, outbox.c.state == "pending")
    conn.execute(query.values(state=state, error=error, tried_at=now, attempts=attempts))


def abandon(conn: Connection, older_than: float, now: float, untried_error: str) -> list[str]:
    """Fail what has waited too long, and return the receiver of each such row."""
    error = func.coalesce(outbox.c.error, untried_error)
    query = update(outbox).where(outbox.c.state == "pending", outbox.c.at < older_than)
    query = query.values(state="failed", error=error, tried_at=now)
    return list(conn.scalars(query.returning(outbox.c.receiver)))


def lock_turn(conn: Connection, receiver: str) -> Turn:
    insert_new(conn, receiver_turns, Turn._fields, [Turn(receiver)])
    query = select(receiver_turns).where(receiver_turns.c.receiver == receiver)
    return Turn(*conn.execute(for_update(query)).one())


def save_turn(conn: Connection, turn: Turn) -> None:
    upsert(conn, receiver_turns, Turn._fields, [turn], replace=Turn._fields[1:])
