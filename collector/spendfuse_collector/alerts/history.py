"""Past alerts, and what became of each."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet, format_key
from spendfuse_collector.alerts.events import EVENT, AccountEvent
from spendfuse_collector.alerts.wording import Severity, tell
from spendfuse_collector.store.actions import storable
from spendfuse_collector.store.alerts import newest_alerts
from spendfuse_collector.store.outbox import State, deliveries_of


@dataclass(frozen=True)
class Delivery:
    receiver: str
    state: State
    attempts: int
    error: str | None


@dataclass(frozen=True)
class AlertSummary:
    id: str
    at: datetime
    kind: str
    severity: Severity
    rule: str | None
    key: str
    title: str
    text: str
    deliveries: list[Delivery]


def list_alerts(
    conn: Connection,
    rules: RuleSet,
    limit: int = 100,
    offset: int = 0,
    *,
    rule: str | None = None,
    kind: str | None = None,
) -> list[AlertSummary]:
    """The newest first, each worded as it was at its time."""
    rows = newest_alerts(conn, limit, offset, rule and storable(rule), kind and storable(kind))
    deliveries = defaultdict(list)
    for sent in deliveries_of(conn, [row.id for row in rows]):
        delivery = Delivery(sent.receiver, sent.state, sent.attempts, sent.error)
        deliveries[sent.alert_id].append(delivery)
    summaries = []
    for row in rows:
        event, at = EVENT.validate_json(row.event), datetime.fromtimestamp(row.at, UTC)
        story = tell(event, rules, at)
        summaries.append(
            AlertSummary(
                id=row.id,
                at=at,
                kind=row.kind,
                severity=story.severity,
                rule=row.rule,
                key=format_key(event.key) if isinstance(event, AccountEvent) else "",
                title=story.title,
                text=story.text,
                deliveries=deliveries[row.id],
            )
        )
    return summaries
