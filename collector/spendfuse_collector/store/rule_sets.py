"""The rules that replicas share: one set for `spendfuse serve`, and the last `spendfuse run`'s."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from sqlalchemy import Connection, select, update

from spendfuse_collector.store.dialect import insert, lock, now_epoch_seconds
from spendfuse_collector.store.tables.control import rule_sets

Command = Literal["serve", "run"]


@dataclass(frozen=True)
class StoredRules:
    command: Command
    digest: str
    rules: dict[str, Any]
    version: int
    replaced: list[str]
    seen_at: float
    stopped: bool


def lock_rule_sets(conn: Connection) -> None:
    lock(conn, "rules")


def read_rule_sets(conn: Connection) -> dict[Command, StoredRules]:
    """The oldest first."""
    rows = conn.execute(select(rule_sets).order_by(rule_sets.c.version))
    return {row.command: StoredRules(**row._asdict()) for row in rows}


def write_rule_set(conn: Connection, stored: StoredRules) -> None:
    values = asdict(stored)
    statement = insert(conn, rule_sets).values(values)
    conn.execute(statement.on_conflict_do_update(index_elements=["command"], set_=values))


def mark_seen(conn: Connection, digest: str, *, stopped: bool = False) -> bool:
    """Record that a replica has the served rules in its file. False if others are in force."""
    statement = (
        update(rule_sets)
        .where(rule_sets.c.command == "serve", rule_sets.c.digest == digest)
        .values(seen_at=now_epoch_seconds(conn), stopped=stopped)
    )
    return conn.execute(statement).rowcount > 0
