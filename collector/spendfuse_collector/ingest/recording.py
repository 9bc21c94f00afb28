"""The one transaction that takes entries into the ledger, rollups, accounts, kills and alerts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse_collector.alerts.notices import notice
from spendfuse_collector.budgets.charging import charge
from spendfuse_collector.control.kills import trip
from spendfuse_collector.ingest.twins import stored_relatives, surplus
from spendfuse_collector.store.days import open_days, quarter_of
from spendfuse_collector.store.entries import (
    Entry,
    EntryKey,
    insert_entries,
    label_columns,
    lock_ledger,
    stop_counting,
    to_row,
)
from spendfuse_collector.store.rollups import Counted, add_to_rollups, pack
from spendfuse_collector.store.runs import add_to_runs
from spendfuse_collector.store.twins import twin_keys


class Recorded(NamedTuple):
    new: list[Entry]  # counted from now on
    taken_back: list[Entry]  # counted before, and now known to be twins
    too_old: set[EntryKey]  # of days that retention has pruned


def record(conn: Connection, rules: RuleSet, entries: Sequence[Entry]) -> Recorded:
    """Count the entries that are new. Every table is written in order of key: no deadlocks."""
    # Twins on two replicas must see each other, and two of our own spans are never twins.
    lock_ledger(conn, alone=not all(entry.ours for entry in entries))
    by_key = {entry.key: entry for entry in reversed(entries)}
    day_of = open_days(conn, {quarter_of(key[0]) for key in by_key}, rules.timezone)
    too_old: set[EntryKey] = set()
    if any(day.pruned for day in day_of.values()):
        too_old = {key for key in by_key if day_of[quarter_of(key[0])].pruned}
    keys = sorted(by_key.keys() - too_old)
    entries = [by_key[key] for key in keys]

    lookups = [twin_keys(entry) for entry in entries]
    relatives = stored_relatives(conn, entries, lookups)
    rows, counted = [], {}
    for key, entry, lookup in zip(keys, entries, lookups, strict=True):
        figures, labels, quarter = entry.figures, label_columns(entry.labels), quarter_of(key[0])
        rows.append(to_row(entry, figures, labels, lookup))
        counted[key] = Counted(quarter, day_of[quarter].start, labels, pack(figures))
    inserted = insert_entries(conn, rows)

    new_keys = [key for key in keys if key in inserted]
    taken_back = []
    if twins := surplus([*(by_key[key] for key in new_keys), *relatives]):
        twin_of = {twin.key: twin for twin in twins}
        taken_back = [twin_of[key] for key in sorted(stop_counting(conn, twins) - inserted)]
        new_keys = [key for key in new_keys if key not in twin_of]
    new = [by_key[key] for key in new_keys]
    if new or taken_back:
        _add(conn, new, [counted[key] for key in new_keys], sign=1)
        if taken_back:
            _add(conn, taken_back, _as_counted(conn, rules, taken_back), sign=-1)
        # Last, so that leases wait for the accounts' locks as briefly as can be.
        changes = charge(conn, rules, new, taken_back)
        trip(conn, rules, changes)
        notice(conn, rules, new, changes)
    return Recorded(new, taken_back, too_old)


def _add(conn: Connection, entries: list[Entry], counted: list[Counted], *, sign: int) -> None:
    add_to_rollups(conn, counted, sign=sign)
    add_to_runs(conn, entries, counted, sign=sign)


def _as_counted(conn: Connection, rules: RuleSet, stored: list[Entry]) -> list[Counted]:
    day_of = open_days(conn, {quarter_of(entry.ended_ns) for entry in stored}, rules.timezone)
    return [Counted.of(entry, day_of[quarter_of(entry.ended_ns)].start) for entry in stored]
