"""Writes events down as alerts, and puts them in the outbox of each receiver that wants them."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterable, Sequence

from sqlalchemy import Connection

from spendfuse.rules.model import Key, RuleSet
from spendfuse_collector.alerts.events import (
    EVENT,
    AccountEvent,
    Digest,
    Event,
    KillEvent,
    LimitRaised,
    UnpricedModel,
)
from spendfuse_collector.store import alerts as store
from spendfuse_collector.store.alerts import AlertRow
from spendfuse_collector.store.dialect import notify, now_epoch_seconds
from spendfuse_collector.store.outbox import OutboxRow, enqueue

SIGNAL = "alerts"
KILLS_TOPIC = "kills"


def record(conn: Connection, rules: RuleSet, events: Sequence[Event]) -> None:
    if not events:
        return
    now = now_epoch_seconds(conn)
    rows = [
        AlertRow(
            # One microsecond apart, so that ids keep the order of the events.
            id=f"{int(now * 1_000_000) + position:014x}{secrets.token_hex(5)}",
            at=now,
            kind=event.kind,
            rule=event.rule,
            event=event.model_dump_json(),
            routed=bool(rules.receivers),
        )
        for position, event in enumerate(events)
    ]
    store.insert_alerts(conn, rows)
    _route(conn, rules, zip(rows, events, strict=True))


def route_unrouted(conn: Connection, rules: RuleSet, since: float) -> None:
    """Take on what was recorded by a process with no receivers, such as `spendfuse kill`."""
    rows = store.take_unrouted(conn, since)
    _route(conn, rules, ((row, EVENT.validate_json(row.event)) for row in rows))


def rule_topic(rule: str) -> str:
    return f"rule {rule}"


def key_subject(key: Key) -> str:
    return json.dumps(key)


def _route(conn: Connection, rules: RuleSet, alerts: Iterable[tuple[AlertRow, Event]]) -> None:
    chosen = {rule.name: rule.alert.to for rule in rules.rules}
    rows = []
    for alert, event in alerts:
        if isinstance(event, Digest):
            wanted: Iterable[str] = [event.receiver]
        else:
            wanted = chosen.get(event.rule or "") or rules.receivers
        mutable = not isinstance(event, KillEvent | LimitRaised)
        rows += [
            OutboxRow(alert.id, receiver, alert.at, _topic(event), _subject(event), mutable)
            for receiver in wanted
            if receiver in rules.receivers
        ]
    enqueue(conn, rows)
    notify(conn, SIGNAL)


def _topic(event: Event) -> str:
    if isinstance(event, UnpricedModel):
        return event.kind
    if event.rule is not None:
        return rule_topic(event.rule)
    return KILLS_TOPIC if isinstance(event, KillEvent) else event.kind


def _subject(event: Event) -> str:
    if isinstance(event, AccountEvent):
        return key_subject(event.key)
    if isinstance(event, KillEvent):
        return key_subject(tuple((label, "|".join(globs)) for label, globs in event.match.items()))
    return event.model if isinstance(event, UnpricedModel) else event.kind
