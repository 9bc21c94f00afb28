"""The daily digest: yesterday's spend, for each receiver that asks for it."""

from __future__ import annotations

from datetime import date, datetime
from zoneinfo import ZoneInfo

from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse.rules.windows import window_bounds
from spendfuse.wire.leases import FOREVER
from spendfuse_collector.alerts.events import AccountEvent, Digest
from spendfuse_collector.alerts.recording import record
from spendfuse_collector.reports.spend import spend, total
from spendfuse_collector.store.accounts import Series, fullest_accounts, window_times
from spendfuse_collector.store.alerts import count_alerts, fingerprint, present_marks, set_marks
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.outbox import count_by_receiver

_MOST_LISTED = 5
_REMEMBER_SECONDS = 3 * 86_400


def due_digests(conn: Connection, rules: RuleSet) -> list[Digest]:
    """Those not yet made today. A collector that was down at the time makes up for it."""
    now = now_epoch_seconds(conn)
    local = datetime.fromtimestamp(now, ZoneInfo(rules.timezone))
    start, end = window_bounds(
        "day", rules.timezone, window_bounds("day", rules.timezone, now)[0] - 1
    )
    day = datetime.fromtimestamp(start, local.tzinfo).date()
    receivers = [
        name
        for name, receiver in rules.receivers.items()
        if receiver.digest is not None
        and receiver.digest <= local.time()
        and not present_marks(conn, [_mark(name, day)])
    ]
    if not receivers:
        return []
    totals = total(conn, rules, start, end)
    before = total(conn, rules, window_bounds("day", rules.timezone, start - 1)[0], start)
    # The first idle day is news. The ones after it are not.
    if not any(totals) and not any(before):
        return []
    month = total(conn, rules, window_bounds("month", rules.timezone, start)[0], end)
    top = {}
    for label in ("tenant", "model", "stage"):
        rows = spend(conn, rules, [label], start, end, limit=_MOST_LISTED)
        if any(row.labels[label] for row in rows):
            top[label] = [(row.labels[label], row.totals.nano_usd) for row in rows]
    digest = Digest(
        receiver="",
        day=day,
        cost_nano_usd=totals.nano_usd,
        previous_cost_nano_usd=before.nano_usd,
        month_cost_nano_usd=month.nano_usd,
        calls=totals.calls,
        refused=totals.refused,
        unpriced=totals.unpriced,
        top=top,
        fullest=_fullest(conn, rules, now),
        alerts=count_alerts(conn, start, end),
        undelivered=sum(count_by_receiver(conn, "failed", start).values()),
    )
    return [digest.model_copy(update={"receiver": name}) for name in receivers]


def record_digests(conn: Connection, rules: RuleSet, digests: list[Digest]) -> None:
    by_mark = {_mark(digest.receiver, digest.day): digest for digest in digests}
    first = set_marks(conn, dict.fromkeys(by_mark, now_epoch_seconds(conn) + _REMEMBER_SECONDS))
    record(conn, rules, [by_mark[mark] for mark in first])


def _mark(receiver: str, day: date) -> str:
    return fingerprint("digest", receiver, day.isoformat())


def _fullest(conn: Connection, rules: RuleSet, now: float) -> list[AccountEvent]:
    # A shorter window has only just begun, and says nothing of what the day will bring.
    windows = {
        Series.of(rule, measure): (
            window_bounds(rule.window, rule.timezone, now) if rule.window else FOREVER
        )
        for rule in rules.rules
        if not rule.is_local and rule.window not in ("minute", "hour") and "session" not in rule.per
        for measure in rule.measures
    }
    by_tag = {series.tag: series for series in windows}
    rows = []
    for found in fullest_accounts(conn, windows, "", _MOST_LISTED, 0):
        series, (window_start, resets_at) = by_tag[found.tag], window_times(found.window)
        rows.append(
            AccountEvent(
                rule=series.rule.name,
                key=tuple(zip(series.rule.key_labels, found.key_values, strict=True)),
                measure=series.measure,
                limit=found.row.limit or 0,
                spent=found.row.spent,
                window_start=window_start,
                resets_at=resets_at,
            )
        )
    return rows
