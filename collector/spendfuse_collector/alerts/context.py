"""What a reader wants beside an alert: the pace, when the budget ends, and where it went.

It is looked up when the alert is sent, so that ingest never waits for it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from sqlalchemy import Connection

from spendfuse.rules.measures import BILLED_MEASURES, Measure
from spendfuse.rules.model import Rule, RuleSet
from spendfuse_collector.alerts import events
from spendfuse_collector.alerts.events import EVENT, AccountEvent, Event
from spendfuse_collector.alerts.trends import DAY_HOURS, HOUR_SECONDS
from spendfuse_collector.alerts.wording import rule_named
from spendfuse_collector.reports.spend import spend
from spendfuse_collector.store.alerts import alerts_by_id
from spendfuse_collector.store.recent import Recent, recent_calls

_PACE_SECONDS = 600
_LEAST_PACE_SECONDS = 10
# This many calls are a burst, whose pace is measured from its first call.
_BURST_CALLS = 5
_MOST_TOP = 3
_FARTHEST_SECONDS = 10 * 365 * 86_400


@dataclass(frozen=True)
class Context:
    measure: Measure
    top: dict[str, list[tuple[str, int]]]  # label: its dearest values
    per_hour: int | None = None
    runs_out_at: datetime | None = None


@dataclass(frozen=True)
class Alert:
    id: str
    at: datetime
    event: Event
    context: Context | None = None


def load_alerts(conn: Connection, ids: Sequence[str]) -> list[Alert]:
    """In the order of `ids`."""
    rows = {row.id: row for row in alerts_by_id(conn, ids)}
    return [
        Alert(id, datetime.fromtimestamp(rows[id].at, UTC), EVENT.validate_json(rows[id].event))
        for id in ids
        if id in rows
    ]


def with_context(
    conn: Connection, rules: RuleSet, alerts: Sequence[Alert], now: datetime
) -> list[Alert]:
    recent = None
    filled = []
    for alert in alerts:
        event, rule = alert.event, rule_named(rules, alert.event.rule)
        if rule and isinstance(event, events.SpendEvent):
            # A program's clock may be a little ahead of the database's.
            span = now.timestamp() - _PACE_SECONDS, now.timestamp() + _LEAST_PACE_SECONDS
            recent = recent or recent_calls(conn, *span)
            per_second = _pace(event, rule, *recent, now)
            context = Context(
                event.measure,
                _top(conn, rules, rule, event, now),
                None if per_second is None else round(per_second * HOUR_SECONDS),
                _runs_out_at(event, per_second, alert.at, now),
            )
            alert = replace(alert, context=context)
        elif isinstance(event, events.Digest):
            alert = replace(alert, context=Context("usd", event.top))
        filled.append(alert)
    return filled


def _top(
    conn: Connection, rules: RuleSet, rule: Rule, event: AccountEvent, now: datetime
) -> dict[str, list[tuple[str, int]]]:
    since = event.window_start.timestamp() if event.window_start else 0
    until = event.resets_at.timestamp() if event.resets_at else None
    if isinstance(event, events.Spike):
        since = now.timestamp() - HOUR_SECONDS
    elif {"user", "session"} & {*rule.key_labels, *rule.match}:
        # No rollup has these beside the model, so the ledger is read: a day of it at most.
        since = max(since, now.timestamp() - DAY_HOURS * HOUR_SECONDS)
    # An account of everyone also says who.
    labels = [label for label in ("model", "stage", "tenant") if label not in rule.key_labels]
    index = BILLED_MEASURES.index(event.measure)
    top = {}
    for label in labels:
        rows = spend(
            conn,
            rules,
            [label],
            since,
            until,
            where=dict(event.key),
            match=rule.match,
            check_labels=False,
        )
        amounts = Counter({row.labels[label]: row.totals.amounts[index] for row in rows})
        if any(+amounts):
            top[label] = (+amounts).most_common(_MOST_TOP)
    return top


def _pace(
    event: AccountEvent, rule: Rule, recent: Sequence[Recent], since: float, now: datetime
) -> float | None:
    """For each second: over the last minutes, or over the window if those were idle."""
    own = [r for r in recent if rule.key_for(r.labels) == event.key and rule.applies(r.labels)]
    spent = sum(row.amounts[BILLED_MEASURES.index(event.measure)] for row in own)
    if not spent:
        if event.window_start is None:
            return None
        spent, since = event.spent, event.window_start.timestamp()
    elif sum(row.entries for row in own) >= _BURST_CALLS:
        since = min(row.first_epoch_seconds for row in own)
    return spent / max(now.timestamp() - since, _LEAST_PACE_SECONDS)


def _runs_out_at(
    event: AccountEvent, per_second: float | None, at: datetime, now: datetime
) -> datetime | None:
    if isinstance(event, events.Forecast):
        return event.runs_out_at
    if not per_second or event.is_exhausted:
        return None
    moment = at + timedelta(
        seconds=min((event.limit - event.spent) / per_second, _FARTHEST_SECONDS)
    )
    return max(moment, now) if event.resets_at is None or moment < event.resets_at else None
