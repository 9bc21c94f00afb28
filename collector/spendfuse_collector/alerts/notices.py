"""Where alerts begin: inside the transaction that makes them true."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine

from spendfuse.rules.measures import Measure
from spendfuse.rules.model import Key, RuleSet
from spendfuse.rules.windows import window_bounds
from spendfuse_collector.alerts.early_warnings import add_up_hours
from spendfuse_collector.alerts.events import CreditStuck, Event, ThresholdCrossed
from spendfuse_collector.alerts.recording import record
from spendfuse_collector.alerts.tallies import count_calls
from spendfuse_collector.alerts.thresholds import crossed_thresholds, reached_thresholds
from spendfuse_collector.store.accounts import AccountChange
from spendfuse_collector.store.alerts import fingerprint, present_marks, set_marks
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.entries import Entry

_DAY_SECONDS = 86_400
_SESSION_SECONDS = 30 * _DAY_SECONDS
_FOREVER_SECONDS = 100 * 365 * _DAY_SECONDS
_MOST_REMEMBERED = 100_000


class _Level(NamedTuple):
    rule: str
    key: Key
    window_start: int | None
    measure: Measure
    percent: float

    def mark(self, *more: object) -> str:
        return fingerprint("threshold", *self[:-1], float(self.percent), *more)


# Levels found already told in each database. It only saves asking again at every call.
_told_levels: WeakKeyDictionary[Engine, set[_Level]] = WeakKeyDictionary()


def notice(
    conn: Connection, rules: RuleSet, new: Sequence[Entry], changes: Sequence[AccountChange]
) -> None:
    """Alert on what a batch of calls did. An ordinary batch costs no statement."""
    if changes:
        _notice_thresholds(conn, rules, changes)
        add_up_hours(conn, rules, new)
    unusual = [e for e in new if e.cause or e.crossed or e.cost_source == "unpriced"]
    if unusual:
        count_calls(conn, rules, _without_known_stops(conn, rules, unusual))


def announce(conn: Connection, rules: RuleSet, event: Event) -> None:
    """Alert on something that a person or a job did. Stuck credit is told of once a window."""
    if isinstance(event, CreditStuck):
        account = event.rule, event.key, str(event.window_start)
        ends = event.resets_at.timestamp() if event.resets_at else None
        expiry = mark_expiry(ends, now_epoch_seconds(conn))
        if not set_marks(conn, {fingerprint("stuck", *account, event.holder): expiry}):
            return
    record(conn, rules, [event])


def mark_expiry(window_end: float | None, now: float) -> float:
    """How long to remember that an account's window has been told of."""
    return now + _FOREVER_SECONDS if window_end is None else max(window_end, now) + _DAY_SECONDS


def _notice_thresholds(conn: Connection, rules: RuleSet, changes: Sequence[AccountChange]) -> None:
    told = _told_levels.setdefault(conn.engine, set())
    found = []
    for change in changes:
        at, limit = change.rule.alert.at, change.limit
        spent, exhausted = change.spent_after, change.exhausted_after
        if not at or (not exhausted and spent * 100 < limit * (at[0] - 1)):
            continue
        if reached := reached_thresholds(at, limit, spent, exhausted):
            crossed = crossed_thresholds(
                reached, limit, change.spent_before, spent, change.exhausted_before, exhausted
            )
            account = change.rule.name, change.key, change.window_start, change.measure
            level = _Level(*account, reached[-1])
            if crossed or level not in told:
                found.append((change, level, reached, crossed))
    if not found:
        return

    # A crossing alerts once for each limit, so that a raised limit alerts again. An account that
    # is found above a threshold (a new rule, a lowered limit) alerts if it never has in the window.
    now = now_epoch_seconds(conn)
    expiries = {}
    for change, level, reached, crossed in found:
        expiry = mark_expiry(change.window_end, now)
        if "session" in change.rule.per and change.window_end is None:
            expiry = now + _SESSION_SECONDS
        for percent in reached:
            passed = level._replace(percent=percent)
            expiries[passed.mark()] = expiry
            if percent in crossed:
                expiries[passed.mark(change.limit)] = expiry
    first = set_marks(conn, expiries)

    if len(told) > _MOST_REMEMBERED:
        told.clear()
    events = []
    for change, level, _, crossed in found:
        is_open = change.window_end is None or now < change.window_end
        if (crossed and level.mark(change.limit) in first) or (is_open and level.mark() in first):
            events.append(_threshold_event(change, level.percent, crossed[:-1]))
        elif level.mark() not in first:
            told.add(level)
    record(conn, rules, events)


def _threshold_event(
    change: AccountChange, percent: float, also_passed: tuple[float, ...]
) -> ThresholdCrossed:
    start, end = change.window_start, change.window_end
    return ThresholdCrossed(
        rule=change.rule.name,
        key=change.key,
        measure=change.measure,
        limit=change.limit,
        spent=change.spent_after,
        window_start=None if start is None else datetime.fromtimestamp(start, UTC),
        resets_at=None if end is None else datetime.fromtimestamp(end, UTC),
        percent=percent,
        also_passed=also_passed,
        action=change.rule.action,
    )


def _without_known_stops(conn: Connection, rules: RuleSet, entries: list[Entry]) -> list[Entry]:
    """Leave out the refusals of an account whose 100% alert has already said that it refuses."""
    shared = {r.name: r for r in rules.rules if not r.is_local and 100 in r.alert.at}
    levels: dict[int, list[_Level]] = {}
    for position, entry in enumerate(entries):
        rule = shared.get(entry.rule or "")
        if rule and entry.cause in ("exhausted", "too_large") and not entry.crossed:
            at = entry.ended_epoch_seconds
            start = window_bounds(rule.window, rule.timezone, at)[0] if rule.window else None
            key = rule.key_for(entry.labels)
            levels[position] = [_Level(rule.name, key, start, m, 100) for m in rule.measures]
    if not levels:
        return entries
    marks = {level: level.mark() for level in set().union(*levels.values())}
    present = present_marks(conn, list(marks.values()))
    return [
        entry
        for position, entry in enumerate(entries)
        if not any(marks[level] in present for level in levels.get(position, ()))
    ]
