"""What people and billing systems may do to one account: raise it, set it, free its credit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import Connection

from spendfuse.rules.measures import Measure, format_amount
from spendfuse.rules.model import Key, Rule, RuleSet, format_key
from spendfuse.rules.problems import listed, unknown
from spendfuse.wire.labels import clean_label
from spendfuse_collector.alerts.events import LimitRaised
from spendfuse_collector.alerts.notices import announce
from spendfuse_collector.budgets.granting import close_for_good
from spendfuse_collector.budgets.listing import BudgetRow, current_accounts, describe
from spendfuse_collector.budgets.recalls import push_recalls
from spendfuse_collector.budgets.series import series_of, shared_rules, window_at
from spendfuse_collector.store.accounts import (
    AccountName,
    AccountRow,
    Charge,
    find_accounts,
    name_account,
    open_accounts,
    write_fixed_limit,
    write_marks,
)
from spendfuse_collector.store.actions import log_action
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.leases import stuck_account_ids, write_leases


class UnknownRuleError(ValueError):
    pass


@dataclass(frozen=True)
class Released:
    budget: BudgetRow  # as it is afterwards
    amount: int


def raise_limit(
    conn: Connection,
    rules: RuleSet,
    rule_name: str,
    labels: Mapping[str, str],
    amounts: Mapping[Measure, int],
    *,
    reason: str,
    origin: str,
) -> list[BudgetRow]:
    """Lift an account's limits to `amounts` until its window ends. Raises ValueError."""
    raised = []
    for name, account in _open(conn, _shared_rule(rules, rule_name), labels, amounts):
        measure, before = name.series.measure, describe(name, account).limit
        if amounts[measure] <= before:
            raise ValueError(
                f"{_subject(name)} already has a limit of {_amount(measure, before)}; "
                "give the new limit, not what to add"
            )
        account.raised_limit = amounts[measure]
        row = _save(conn, name, account, "raise", before, reason, origin)
        event = LimitRaised(
            rule=row.rule,
            key=row.key,
            measure=measure,
            limit=row.limit,
            previous_limit=before,
            spent=row.spent,
            window_start=row.window_start,
            resets_at=row.resets_at,
            reason=reason,
            origin=origin,
        )
        announce(conn, rules, event)
        raised.append(row)
    return raised


def set_limit(
    conn: Connection,
    rules: RuleSet,
    rule_name: str,
    labels: Mapping[str, str],
    amounts: Mapping[Measure, int] | None,
    *,
    reason: str,
    origin: str,
) -> list[BudgetRow]:
    """Give an account limits of its own, in every window; None takes them away. Ends a raise."""
    rows = []
    for name, account in _open(conn, _shared_rule(rules, rule_name), labels, amounts):
        before = describe(name, account).limit
        account.fixed_limit = None if amounts is None else amounts[name.series.measure]
        account.raised_limit = 0
        write_fixed_limit(conn, name, account.fixed_limit)
        rows.append(_save(conn, name, account, "limit", before, reason, origin))
    return rows


def release(
    conn: Connection,
    rules: RuleSet,
    rule_name: str | None,
    labels: Mapping[str, str],
    *,
    reason: str,
    origin: str,
) -> list[Released]:
    """Free what silent processes hold, and what is kept for calls whose outcome is unknown.

    It covers the accounts of the rule, or of all rules, whose keys have these labels.
    """
    candidates = shared_rules(rules) if rule_name is None else [_shared_rule(rules, rule_name)]
    for label in labels:
        if not any(label in rule.key_labels for rule in candidates):
            whose = "no rule has accounts" if rule_name is None else f"{rule_name} has no accounts"
            raise ValueError(f"{whose} by `{label}`")
    now = now_epoch_seconds(conn)
    found = find_accounts(conn, stuck_account_ids(conn, now, or_kept=True), lock=True)
    released, wanted = [], set(_as_calls_have(labels).items())
    for name, account in current_accounts(rules, found, now):
        if name.series.rule not in candidates or not wanted <= set(name.key):
            continue
        held_before = account.held
        for lease in account.leases:
            if lease.is_silent(now):
                close_for_good(lease)
            lease.released = lease.kept
        _tell_holders(conn, account)
        if amount := held_before - account.held:
            detail = _amount(name.series.measure, amount)
            log_action(conn, "release", _subject(name), reason=reason, origin=origin, detail=detail)
            released.append(Released(describe(name, account), amount))
    return released


def _shared_rule(rules: RuleSet, name: str) -> Rule:
    for rule in rules.rules:
        if rule.name == name and rule.is_local:
            raise ValueError(
                f"{name} is a `per: {rule.scope}` rule, which each program keeps for itself; "
                "change its limit in the rules file"
            )
        if rule.name == name:
            return rule
    raise UnknownRuleError(unknown("rule", name, [rule.name for rule in shared_rules(rules)]))


def _key(rule: Rule, labels: Mapping[str, str]) -> Key:
    # A user's or a session's account needs no tenant, in a program that has none.
    if not set(rule.per) <= labels.keys() <= set(rule.key_labels):
        if not rule.per:
            raise ValueError(f"{rule.name} has one account for all; name no labels")
        wanted = " ".join(f"{label}=..." for label in rule.key_labels)
        raise ValueError(f"name one account of {rule.name}, with {wanted}")
    return rule.key_for(_as_calls_have(labels))


def _as_calls_have(labels: Mapping[str, str]) -> dict[str, str]:
    return {label: clean_label(value) for label, value in labels.items()}


def _open(
    conn: Connection, rule: Rule, labels: Mapping[str, str], amounts: Mapping[Measure, int] | None
) -> list[tuple[AccountName, AccountRow]]:
    """Lock the account of each measure in `amounts`, or of all the rule's."""
    if amounts is not None and not (amounts and amounts.keys() <= set(rule.measures)):
        measures = listed([f"`{measure}`" for measure in rule.measures], "or")
        raise ValueError(f"give an amount of {measures}, which is what {rule.name} limits")
    key, now = _key(rule, labels), now_epoch_seconds(conn)
    limits = rule.limits_for(labels)
    charges = [
        Charge(
            name_account(series, key, window_at(rule, now)), 0, limits.get(series.measure), int(now)
        )
        for series in series_of(rule)
        if amounts is None or series.measure in amounts
    ]
    accounts = open_accounts(conn, charges)
    return [(charge.name, accounts[charge.name.id]) for charge in charges]


def _save(
    conn: Connection,
    name: AccountName,
    account: AccountRow,
    action: str,
    limit_before: int,
    reason: str,
    origin: str,
) -> BudgetRow:
    # Only spend exhausts an account, so that kills and alerts hear of it.
    account.exhausted = bool(account.exhausted) and account.is_exhausted
    write_marks(conn, [account])
    _tell_holders(conn, account)
    row = describe(name, account)
    detail = f"{_amount(row.measure, limit_before)} to {_amount(row.measure, row.limit)}"
    log_action(conn, action, _subject(name), reason=reason, origin=origin, detail=detail)
    return row


def _tell_holders(conn: Connection, account: AccountRow) -> None:
    for lease in account.leases:
        lease.recalled = not lease.closed
    write_leases(conn, account.leases)
    if account.leases:
        push_recalls(conn)


def _subject(name: AccountName) -> str:
    rule = name.series.rule.name
    return f"{rule} ({format_key(name.key)})" if name.key else rule


def _amount(measure: Measure, amount: int) -> str:
    return format_amount(measure, amount) + ("" if measure == "usd" else f" {measure}")
