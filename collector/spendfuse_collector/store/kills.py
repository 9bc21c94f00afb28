"""Kills. Each change raises the fleet's version, which is how programs hear of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, insert, or_, select, update

from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.fleet import next_version
from spendfuse_collector.store.tables.control import kills


@dataclass(frozen=True)
class StoredKill:
    id: str
    match: dict[str, tuple[str, ...]]
    reason: str
    origin: str
    rule: str | None
    version: int  # the first that held it
    created_at: datetime
    expires_at: datetime | None


def insert_kill(
    conn: Connection,
    kill_id: str,
    match: Mapping[str, tuple[str, ...]],
    *,
    reason: str,
    origin: str,
    rule: str | None,
    expires_at: float | None,
) -> StoredKill | None:
    """None if the id is taken."""
    version = next_version(conn)
    if has_kill(conn, kill_id):
        return None
    statement = insert(kills).values(
        id=kill_id,
        match=dict(match),
        reason=reason,
        origin=origin,
        rule=rule,
        version=version,
        created_at=now_epoch_seconds(conn),
        expires_at=expires_at,
    )
    return _kill(conn.execute(statement.returning(kills)).one())


def has_kill(conn: Connection, kill_id: str) -> bool:
    """Whether there is or ever was such a kill."""
    return conn.scalar(select(kills.c.id).where(kills.c.id == kill_id)) is not None


def kills_in_force(conn: Connection) -> list[StoredKill]:
    """The oldest first."""
    running = or_(kills.c.expires_at.is_(None), kills.c.expires_at > now_epoch_seconds(conn))
    statement = select(kills).where(kills.c.lifted_at.is_(None), running).order_by(kills.c.version)
    return [_kill(row) for row in conn.execute(statement)]


def any_kill_expired(conn: Connection) -> bool:
    return conn.scalar(select(kills.c.id).where(_expired(conn)).limit(1)) is not None


def lift_kill(conn: Connection, kill_id: str) -> StoredKill | None:
    return next(iter(_lift(conn, kills.c.id == kill_id)), None)


def lift_expired_kills(conn: Connection) -> list[StoredKill]:
    return _lift(conn, _expired(conn))


def _expired(conn: Connection) -> ColumnElement[bool]:
    return kills.c.lifted_at.is_(None) & (kills.c.expires_at <= now_epoch_seconds(conn))


def _lift(conn: Connection, which: ColumnElement[bool]) -> list[StoredKill]:
    next_version(conn)
    statement = update(kills).where(kills.c.lifted_at.is_(None), which).returning(kills)
    return [_kill(row) for row in conn.execute(statement.values(lifted_at=now_epoch_seconds(conn)))]


def _kill(row: Row[Any]) -> StoredKill:
    return StoredKill(
        id=row.id,
        match={label: tuple(globs) for label, globs in row.match.items()},
        reason=row.reason,
        origin=row.origin,
        rule=row.rule,
        version=row.version,
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        expires_at=datetime.fromtimestamp(row.expires_at, UTC) if row.expires_at else None,
    )
