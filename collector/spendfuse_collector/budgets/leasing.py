"""Answers holders' messages, each in one transaction."""

from __future__ import annotations

from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse.wire.leases import Farewell, Message, Reply
from spendfuse_collector.budgets.granting import Target, close_for_good, decide
from spendfuse_collector.budgets.recalls import push_recalls
from spendfuse_collector.budgets.series import series_by_tag, window_at
from spendfuse_collector.store.accounts import (
    AccountName,
    Charge,
    Series,
    find_accounts,
    name_account,
    open_accounts,
)
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.leases import (
    FAREWELL_SEQ,
    Gaps,
    hear_holder,
    leased_account_ids,
    read_gaps,
    write_leases,
)


def answer(conn: Connection, rules: RuleSet, message: Message) -> Reply:
    now = now_epoch_seconds(conn)
    if not hear_holder(conn, message.holder, message.seq, now, message.dropped_calls):
        return Reply(seq=message.seq)
    names = name_accounts(rules, message, now)
    openings = {
        name.id: Charge(name, 0, min(report.limit, highest_limit(name.series)), int(now))
        for report in message.leases
        if (name := names.get(report.number))
    }
    accounts = open_accounts(conn, list(openings.values()))
    targets = {
        number: Target(accounts[name.id], name.window, highest_limit(name.series))
        for number, name in names.items()
    }
    decision = decide(message, targets, now)
    write_leases(conn, dict.fromkeys(decision.changed))
    if decision.recalled:
        push_recalls(conn)
    return decision.reply


def name_accounts(rules: RuleSet, message: Message, now: float) -> dict[int, AccountName]:
    """The account of each lease, by number, if the rules have one for it."""
    known, names = series_by_tag(rules), {}
    for report in message.leases:
        series = known.get(report.tag)
        if series and tuple(label for label, _ in report.key) == series.rule.key_labels:
            at = now if report.window_start is None else min(report.window_start, now)
            names[report.number] = name_account(series, report.key, window_at(series.rule, at))
    return names


def highest_limit(series: Series) -> int:
    limits = (series.rule.limit, *(override.limit for override in series.rule.overrides))
    return max(limit.get(series.measure, 0) for limit in limits)


def take_leave(conn: Connection, farewell: Farewell) -> None:
    """Close a holder's leases. Doing so twice changes nothing."""
    now = now_epoch_seconds(conn)
    hear_holder(
        conn, farewell.holder, FAREWELL_SEQ, now, farewell.dropped_calls, gone=farewell.complete
    )
    if not farewell.complete:
        return
    kept = dict(farewell.kept)
    rows = [
        row
        for account in find_accounts(conn, leased_account_ids(conn, farewell.holder), lock=True)
        for row in account.row.leases
        if row.holder == farewell.holder
    ]
    for row in rows:
        close_for_good(row, kept.get(row.number, 0))
    write_leases(conn, rows)


def ledger_gaps(conn: Connection, since_epoch_seconds: float = 0) -> Gaps:
    """What the ledger may lack, by the processes heard from since then."""
    return read_gaps(conn, now_epoch_seconds(conn), since_epoch_seconds)
