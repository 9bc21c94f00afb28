"""Counts stopped and unpriced calls: the first alerts at once, the rest in a rare summary."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, cast

from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse_collector.alerts.events import EVENT, Event, TallyEvent, UnpricedModel
from spendfuse_collector.alerts.recording import record
from spendfuse_collector.store import alerts as store
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.entries import Entry

FIRST_SUMMARY_SECONDS = 600
SUMMARY_SECONDS = 3600
UNPRICED_SUMMARY_SECONDS = 86_400
_MOST_TENANTS = 20
_PERCENT = re.compile(r"[0-9]{1,4}(\.[0-9]{1,2})?")

# The fields that tell one tally from another.
_Sort = tuple[tuple[str, Any], ...]


def count_calls(conn: Connection, rules: RuleSet, entries: Sequence[Entry]) -> None:
    by_sort: defaultdict[_Sort, list[Entry]] = defaultdict(list)
    for entry in entries:
        for fields in _sorts(entry):
            by_sort[tuple(fields.items())].append(entry)
    if by_sort:
        tallies = {store.fingerprint(sort): _tally(sort, calls) for sort, calls in by_sort.items()}
        _add(conn, rules, tallies)


def summarise_due(conn: Connection, rules: RuleSet) -> None:
    if due := store.due_tallies(conn, now_epoch_seconds(conn)):
        _add(conn, rules, dict.fromkeys(due))


def _sorts(entry: Entry) -> list[dict[str, Any]]:
    sorts: list[dict[str, Any]] = []
    if entry.cause == "unpriced" or (entry.cost_source == "unpriced" and entry.requests):
        refused = entry.cause == "unpriced"
        model = entry.labels.get("model", "")
        rule = entry.rule if refused else None
        sorts.append({"kind": "unpriced", "rule": rule, "model": model, "refused": refused})
    # A kill has its own alert, and a reply that a `trim` rule shortened is as it was asked for.
    if entry.cause not in (None, "unpriced", "killed") and entry.action != "trim":
        sorts.append({"kind": "stopped", "rule": entry.rule, "cause": entry.cause})
    highest: dict[tuple[str, str], float] = {}
    for crossing in entry.crossed:
        match crossing.split(" ", 2):
            case [percent, measure, rule] if _PERCENT.fullmatch(percent):
                highest[rule, measure] = max(float(percent), highest.get((rule, measure), 0))
    return sorts + [
        {"kind": "local_threshold", "rule": rule, "percent": percent, "measure": measure}
        for (rule, measure), percent in highest.items()
    ]


def _tally(sort: _Sort, calls: Sequence[Entry]) -> TallyEvent:
    latest = max(calls, key=lambda call: call.ended_ns)
    tenants = Counter(call.labels["tenant"] for call in calls if "tenant" in call.labels)
    fields = {
        "calls": len(calls),
        "since": datetime.fromtimestamp(min(call.ended_epoch_seconds for call in calls), UTC),
        "latest_labels": latest.labels,
        "latest_run_id": latest.run_id,
        "tenants": dict(tenants.most_common(_MOST_TENANTS)),
    }
    return cast(TallyEvent, EVENT.validate_python(dict(sort) | fields))


def _add(conn: Connection, rules: RuleSet, news: Mapping[str, TallyEvent | None]) -> None:
    now = now_epoch_seconds(conn)
    told: list[Event] = []
    rows: list[tuple[str, str | None, float]] = []
    for id, untold, quiet_until in store.lock_tallies(conn, list(news)):
        earlier = cast(TallyEvent, EVENT.validate_json(untold)) if untold else None
        tally = _merged(earlier, news[id])
        if tally is None:
            continue
        if now < quiet_until:
            rows.append((id, tally.model_dump_json(), quiet_until))
            continue
        repeated = earlier is not None or now < quiet_until + SUMMARY_SECONDS
        told.append(tally.model_copy(update={"repeated": repeated}))
        quiet_seconds = SUMMARY_SECONDS if repeated else FIRST_SUMMARY_SECONDS
        if isinstance(tally, UnpricedModel) and not tally.refused:
            quiet_seconds = UNPRICED_SUMMARY_SECONDS
        rows.append((id, None, now + quiet_seconds))
    store.save_tallies(conn, rows)
    record(conn, rules, told)


def _merged(earlier: TallyEvent | None, later: TallyEvent | None) -> TallyEvent | None:
    if earlier is None or later is None:
        return earlier or later
    tenants = Counter(earlier.tenants) + Counter(later.tenants)
    return later.model_copy(
        update={
            "calls": earlier.calls + later.calls,
            "since": min(earlier.since, later.since),
            "tenants": dict(tenants.most_common(_MOST_TENANTS)),
        }
    )
