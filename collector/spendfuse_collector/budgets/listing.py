"""The accounts of the current windows, as people see them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection

from spendfuse.rules.measures import Measure
from spendfuse.rules.model import Action, Key, RuleSet
from spendfuse_collector.budgets.series import series_by_tag, window_at
from spendfuse_collector.store.accounts import (
    AccountName,
    AccountRow,
    Found,
    find_accounts,
    fullest_accounts,
    name_account,
    window_times,
)
from spendfuse_collector.store.dialect import now_epoch_seconds


@dataclass(frozen=True)
class BudgetRow:
    rule: str
    key: Key
    measure: Measure
    limit: int
    spent: int  # by the ledger
    held: int  # lent to processes, or spent and on its way to the ledger
    window_start: datetime | None
    resets_at: datetime | None
    action: Action
    exhausted: bool
    raised: bool  # the limit is for this window only
    fixed: bool  # a limit was set through the API


def list_budgets(
    conn: Connection, rules: RuleSet, *, search: str = "", limit: int = 100, offset: int = 0
) -> list[BudgetRow]:
    """Fullest first. `search` is part of a rule's name or a label's value, or `label=value`."""
    now = now_epoch_seconds(conn)
    windows = {series: window_at(series.rule, now) for series in series_by_tag(rules).values()}
    found = fullest_accounts(conn, windows, search.replace("\0", ""), limit, offset)
    return [describe(name, account) for name, account in current_accounts(rules, found, now)]


def find_budget(
    conn: Connection, rules: RuleSet, rule_name: str, labels: Mapping[str, str], measure: Measure
) -> BudgetRow | None:
    """The current window's account for these labels, if it has been used."""
    now = now_epoch_seconds(conn)
    ids = [
        name_account(series, series.rule.key_for(labels), window_at(series.rule, now)).id
        for series in series_by_tag(rules).values()
        if (series.rule.name, series.measure) == (rule_name, measure)
    ]
    found = current_accounts(rules, find_accounts(conn, ids, lock=False), now)
    return next((describe(name, account) for name, account in found), None)


def current_accounts(
    rules: RuleSet, found: Iterable[Found], now: float
) -> Iterator[tuple[AccountName, AccountRow]]:
    """Those that belong to a rule in force, and to its present window."""
    known = series_by_tag(rules)
    for account in found:
        series = known.get(account.tag)
        if series and account.window == window_at(series.rule, now):
            key = tuple(zip(series.rule.key_labels, account.key_values, strict=True))
            yield name_account(series, key, account.window), account.row


def describe(name: AccountName, account: AccountRow) -> BudgetRow:
    rule, limit = name.series.rule, account.limit_given(account.rule_limit or 0)
    return BudgetRow(
        rule.name,
        name.key,
        name.series.measure,
        limit,
        account.spent,
        account.held,
        *window_times(name.window),
        action=rule.action,
        exhausted=account.is_exhausted,
        raised=0 < account.raised_limit == limit,
        fixed=account.fixed_limit is not None,
    )
