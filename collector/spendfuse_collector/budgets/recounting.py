"""Brings accounts in line with changed rules, while ingest and leases go on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from sqlalchemy import Connection

from spendfuse.rules.measures import BILLED_MEASURES
from spendfuse.rules.model import Key, Rule, RuleSet
from spendfuse_collector.budgets.series import (
    SESSION_IDLE_SECONDS,
    counts,
    forgets_idle_accounts,
    series_of,
    shared_rules,
    window_at,
)
from spendfuse_collector.store.accounts import Charge, Series, name_account, write_rule_limit
from spendfuse_collector.store.database import Database
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.label_totals import label_totals
from spendfuse_collector.store.recounts import Correction, find_corrections, write_corrections

PAGE_ACCOUNTS = 512


async def recount(db: Database, old_rules: RuleSet, new_rules: RuleSet) -> None:
    """Add to the accounts of changed rules what the ledger has and they lack. May be repeated."""
    before = {rule.name: rule for rule in shared_rules(old_rules)}
    for rule in shared_rules(new_rules):
        old = before.get(rule.name)
        if old is None or _counting(old) != _counting(rule):
            for page in await db.read(_corrections, rule):
                await db.write(write_corrections, page)


def adopt_limits(conn: Connection, old_rules: RuleSet, new_rules: RuleSet) -> None:
    """Give accounts their rule's new limit, where it is the same for every call."""
    now = now_epoch_seconds(conn)
    for rule in shared_rules(new_rules):
        if rule not in old_rules.rules and not rule.overrides:
            for series in series_of(rule):
                write_rule_limit(conn, series, window_at(rule, now), rule.limit[series.measure])


def _counting(rule: Rule) -> object:
    # With overrides, only the ledger knows which labels choose each account's limit.
    limits = (rule.limit, rule.overrides) if rule.overrides else None
    return rule.match, {series.tag for series in series_of(rule)}, limits


def _corrections(conn: Connection, rule: Rule) -> list[list[Correction]]:
    """The ledger and the accounts are read on one snapshot, so their difference is exact."""
    totals, pages = _totals(conn, rule), []
    while page := list(itertools.islice(totals, PAGE_ACCOUNTS)):
        if corrections := find_corrections(conn, page):
            pages.append(corrections)
    return pages


def _totals(conn: Connection, rule: Rule) -> Iterator[Charge]:
    now = int(now_epoch_seconds(conn))
    window = window_at(rule, now)
    since = now - SESSION_IDLE_SECONDS if forgets_idle_accounts(rule) else window[0]
    judged = [*rule.match, *(label for override in rule.overrides for label in override.match)]
    sums = label_totals(
        conn, rule.key_labels, judged, since, window[1] or None, exact_times=bool(rule.overrides)
    )
    indexes = {series: BILLED_MEASURES.index(series.measure) for series in series_of(rule)}
    for _, group in itertools.groupby(sums, key=lambda total: total.group):
        totals: dict[tuple[Key, Series], Charge] = {}
        for _, labels, used_at, amounts in sorted(group, key=lambda total: total.used_at):
            if not counts(rule, labels):
                continue
            key, limits = rule.key_for(labels), rule.limits_for(labels)
            for series, index in indexes.items():
                if (total := totals.get((key, series))) is None:
                    name = name_account(series, key, window)
                    total = totals[key, series] = Charge(name, 0, None, 0)
                total.amount += amounts[index]
                total.rule_limit, total.used_at = limits.get(series.measure), min(used_at, now)
        yield from totals.values()
