"""Forecast and spike warnings. Ingest only adds up hours; a background job judges them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import Connection

from spendfuse.rules.measures import BILLED_MEASURES
from spendfuse.rules.model import Rule, RuleSet
from spendfuse.rules.windows import window_bounds
from spendfuse.wire.leases import FOREVER
from spendfuse_collector.alerts import trends
from spendfuse_collector.alerts.events import AccountEvent, Event, Forecast, Spike
from spendfuse_collector.alerts.recording import record
from spendfuse_collector.alerts.trends import HISTORY_HOURS, HOUR_SECONDS, LEAST_AMOUNT
from spendfuse_collector.alerts.wording import rule_named
from spendfuse_collector.store import account_hours
from spendfuse_collector.store.account_hours import Watched
from spendfuse_collector.store.accounts import Series, find_accounts, name_account, window_times
from spendfuse_collector.store.alerts import fingerprint, present_marks, set_marks
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.entries import Entry

_MOST_ACCOUNTS_A_ROUND = 100
_SPIKE_REPEAT_SECONDS = 6 * HOUR_SECONDS


class Finding(NamedTuple):
    event: Event
    mark: str
    quiet_until: float


def is_watched(rule: Rule) -> bool:
    return rule.alert.forecast or rule.alert.spike is not None


def add_up_hours(conn: Connection, rules: RuleSet, entries: Sequence[Entry]) -> None:
    amounts: Counter[tuple[Watched, int]] = Counter()
    for rule in filter(is_watched, rules.rules):
        for entry in entries:
            if rule.applies(entry.labels) and not rule.falls_back_to_run(entry.labels):
                key, hour = rule.key_for(entry.labels), entry.ended_epoch_seconds // HOUR_SECONDS
                for measure in rule.measures:
                    amount = entry.amounts[BILLED_MEASURES.index(measure)]
                    amounts[Watched(rule.name, key, measure), hour] += amount
    if amounts:
        account_hours.add_to_hours(conn, amounts)


def take_accounts(conn: Connection) -> list[Watched]:
    now = now_epoch_seconds(conn)
    return account_hours.take_unjudged(conn, _hour(now) - 1, now, _MOST_ACCOUNTS_A_ROUND)


def judge(conn: Connection, rules: RuleSet, accounts: Sequence[Watched]) -> list[Finding]:
    now = now_epoch_seconds(conn)
    return [
        finding
        for account in accounts
        if (rule := rule_named(rules, account.rule)) and account.measure in rule.measures
        for finding in _judge(conn, rule, account, now)
    ]


def warn(conn: Connection, rules: RuleSet, findings: Sequence[Finding]) -> None:
    events = {finding.mark: finding.event for finding in findings}
    first = set_marks(conn, {finding.mark: finding.quiet_until for finding in findings})
    record(conn, rules, [event for mark, event in events.items() if mark in first])


def prune_step(conn: Connection) -> bool:
    return account_hours.prune_hours(conn, _hour(now_epoch_seconds(conn)) - HISTORY_HOURS)


def _judge(conn: Connection, rule: Rule, account: Watched, now: float) -> Iterator[Finding]:
    start, end = window = window_bounds(rule.window, rule.timezone, now) if rule.window else FOREVER
    name = name_account(Series.of(rule, account.measure), account.key, window)
    row = next((found.row for found in find_accounts(conn, [name.id], lock=False)), None)
    if row is None or row.limit is None:
        return
    spent, limit, least, hour = row.spent, row.limit, LEAST_AMOUNT[account.measure], _hour(now)
    forecast_mark = fingerprint("forecast", rule.name, account.key, start, limit)
    spike_mark = fingerprint("spike", rule.name, account.key)
    told = present_marks(conn, [forecast_mark, spike_mark])
    [recent] = account_hours.read_hours(conn, account, range(hour, hour + 1))
    # Once 100% has been told, an early warning would only be noise. A rule that stops nothing
    # can still spike.
    may_run_out = rule.alert.forecast and spent >= least and not row.is_exhausted
    may_run_out = may_run_out and forecast_mark not in told
    may_spike = rule.alert.spike and recent >= least and spike_mark not in told
    may_spike = may_spike and not (row.is_exhausted and rule.holds_money)
    if not (may_run_out or may_spike):
        return

    hourly = account_hours.read_hours(conn, account, range(hour - HISTORY_HOURS, hour))
    into_hour = now % HOUR_SECONDS
    window_start, resets_at = window_times(window)
    standing = AccountEvent(
        **account._asdict(),
        limit=limit,
        spent=spent,
        window_start=window_start,
        resets_at=resets_at,
    )
    factor = rule.alert.spike if may_spike else None
    if factor and (usual := trends.spike_baseline(hourly, recent, into_hour, factor)):
        span_seconds = round(max(into_hour, trends.LEAST_SPIKE_SPAN_SECONDS))
        spike = Spike(**dict(standing), recent=recent, usual=usual, span_seconds=span_seconds)
        yield Finding(spike, spike_mark, now + _SPIKE_REPEAT_SECONDS)
    if may_run_out:
        expected = trends.outlook(hourly, into_hour, spent, limit, now - start, end - now)
        if trends.will_run_out(expected, spent, limit, (now - start) / (end - start)):
            runs_out_at = datetime.fromtimestamp(now + (expected.seconds_until_spent or 0), UTC)
            event = Forecast(
                **dict(standing), projected=expected.projected, runs_out_at=runs_out_at
            )
            yield Finding(event, forecast_mark, end)


def _hour(epoch_seconds: float) -> int:
    return int(epoch_seconds // HOUR_SECONDS)
