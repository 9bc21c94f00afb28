"""Silences: for a while, one receiver hears nothing of a rule or of one of its accounts."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import Connection

from spendfuse.rules.measures import format_duration
from spendfuse.rules.model import Key, format_key
from spendfuse_collector.alerts.recording import key_subject, rule_topic
from spendfuse_collector.store import alerts as store
from spendfuse_collector.store.actions import log_action
from spendfuse_collector.store.alerts import SilenceRow
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.outbox import OutboxRow


@dataclass(frozen=True)
class Silence:
    id: str
    receiver: str
    rule: str
    key: str  # "" for the whole rule
    until: datetime
    origin: str

    @property
    def subject(self) -> str:
        return f"{self.rule} ({self.key})" if self.key else self.rule


def silence(
    conn: Connection, receiver: str, rule: str, key: Key, seconds: float, *, origin: str
) -> Silence:
    """An empty key silences the whole rule. Kills and raises are told all the same."""
    until = now_epoch_seconds(conn) + seconds
    id = store.fingerprint(receiver, rule, key)
    row = SilenceRow(id, receiver, rule, key_subject(key), until, origin)
    store.save_silence(conn, row)
    made = _public(row)
    detail = f"at {receiver} for {format_duration(seconds)}"
    log_action(conn, "silence", made.subject, reason="", origin=origin, detail=detail)
    return made


def list_silences(conn: Connection) -> list[Silence]:
    return [_public(row) for row in store.silences_in_force(conn, now_epoch_seconds(conn))]


def end_silence(conn: Connection, id: str, *, origin: str) -> bool:
    """False if no such silence is in force."""
    ended = next((found for found in list_silences(conn) if found.id == id), None)
    if ended:
        store.delete_silence(conn, id)
        detail = f"ended at {ended.receiver}"
        log_action(conn, "silence", ended.subject, reason="", origin=origin, detail=detail)
    return ended is not None


def silenced_among(conn: Connection, rows: Sequence[OutboxRow], now: float) -> set[str]:
    """The ids of those alerts that a silence holds back."""
    quiet = {(s.receiver, rule_topic(s.rule), s.key) for s in store.silences_in_force(conn, now)}
    whole_rule = key_subject(())
    return {
        row.alert_id
        for row in rows
        if row.mutable
        and any((row.receiver, row.topic, key) in quiet for key in (row.subject, whole_rule))
    }


def _public(row: SilenceRow) -> Silence:
    key = format_key(tuple((label, value) for label, value in json.loads(row.key)))
    until = datetime.fromtimestamp(row.until, UTC)
    return Silence(row.id, row.receiver, row.rule, key, until, row.origin)
