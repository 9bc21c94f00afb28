"""The log of who stopped, resumed or changed what, and why."""

from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import Connection, insert, select

from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.tables.control import actions


@dataclass(frozen=True)
class Action:
    id: int
    at: datetime
    action: str  # kill, resume, raise, limit, release, silence or rules
    subject: str  # what it was done to: "tenant=acme", "tenant-daily (tenant=acme)"
    detail: str  # "$20.00 to $40.00"
    reason: str
    origin: str  # the door, and the person if known: "api", "cli (dana)", "slack (U012AB3CD)"


def log_action(
    conn: Connection, action: str, subject: str, *, reason: str, origin: str, detail: str = ""
) -> None:
    texts = {"subject": subject, "detail": detail, "reason": reason, "origin": origin}
    conn.execute(
        insert(actions).values(
            at=now_epoch_seconds(conn),
            action=action,
            **{column: storable(text) for column, text in texts.items()},
        )
    )


def list_actions(conn: Connection, limit: int = 100, offset: int = 0) -> list[Action]:
    """The newest first."""
    rows = conn.execute(select(actions).order_by(actions.c.id.desc()).limit(limit).offset(offset))
    return [Action(**{**row._asdict(), "at": datetime.fromtimestamp(row.at, UTC)}) for row in rows]


def storable(text: str) -> str:
    """Postgres takes neither NUL nor a lone surrogate."""
    return text.encode(errors="replace").decode().replace("\0", "?")
