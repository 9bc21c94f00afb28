"""Upkeep of accounts: stuck credit, and what is long over."""

from __future__ import annotations

import asyncio
import itertools
from datetime import UTC, datetime

from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse_collector.alerts.events import CreditStuck
from spendfuse_collector.alerts.notices import announce
from spendfuse_collector.budgets.listing import current_accounts, describe
from spendfuse_collector.budgets.series import (
    SESSION_IDLE_SECONDS,
    forgets_idle_accounts,
    series_by_tag,
)
from spendfuse_collector.service import Collector
from spendfuse_collector.store.accounts import find_accounts, forget_accounts
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.leases import forget_holders, stuck_account_ids

ROUND_SECONDS = 5.0
# After an outage of our own, every holder seems silent until it has had time to speak.
LISTENING_ROUNDS = 3
ROUNDS_PER_CLEANING = 720
PAST_SECONDS = 7 * 86_400  # for which ended windows and holders are kept, for late spans
STUCK_PERCENT = 5  # of an account's unspent room, from which a silent holder's credit is news


async def run(collector: Collector) -> None:
    for round_number in itertools.count(1):
        await asyncio.sleep(ROUND_SECONDS)
        rules = collector.rules
        if round_number >= LISTENING_ROUNDS and (
            events := await collector.db.read(find_stuck_credit, rules)
        ):
            await collector.db.write(_announce_all, rules, events)
        if round_number % ROUNDS_PER_CLEANING == 2:
            while await collector.db.write(forget_the_past, rules):
                await asyncio.sleep(0.1)


def find_stuck_credit(conn: Connection, rules: RuleSet) -> list[CreditStuck]:
    now = now_epoch_seconds(conn)
    found = find_accounts(conn, stuck_account_ids(conn, now, or_kept=False), lock=False)
    events = []
    for name, account in current_accounts(rules, found, now):
        silent = [row for row in account.leases if row.is_silent(now) and not row.closed]
        budget, stuck = describe(name, account), sum(row.held for row in silent)
        unspent = budget.limit - budget.spent
        if stuck and unspent > 0 and stuck * 100 >= unspent * STUCK_PERCENT:
            largest = max(silent, key=lambda row: row.held)
            event = CreditStuck(
                rule=budget.rule,
                key=budget.key,
                measure=budget.measure,
                limit=budget.limit,
                spent=budget.spent,
                window_start=budget.window_start,
                resets_at=budget.resets_at,
                holder=largest.holder,
                held=stuck,
                silent_since=datetime.fromtimestamp(largest.heard_at, UTC),
            )
            events.append(event)
    return events


def forget_the_past(conn: Connection, rules: RuleSet) -> bool:
    """Delete a page of what no longer counts. True if there may be more."""
    now = now_epoch_seconds(conn)
    tags = [tag for tag, s in series_by_tag(rules).items() if forgets_idle_accounts(s.rule)]
    more = forget_accounts(
        conn,
        ended_before=now - PAST_SECONDS,
        idle_tags=tags,
        idle_before=now - SESSION_IDLE_SECONDS,
    )
    if not more:
        forget_holders(conn, now - PAST_SECONDS)
    return more


def _announce_all(conn: Connection, rules: RuleSet, events: list[CreditStuck]) -> None:
    for event in events:
        announce(conn, rules, event)
