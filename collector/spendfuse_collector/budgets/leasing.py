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
    hear_holder,
    holders_missed_or_back,
    leased_account_ids,
    mark_missed,
    write_leases,
)
from spendfuse_collector.store.losses import forget_loss, record_loss


def answer(conn: Connection, rules: RuleSet, message: Message) -> Reply:
    now = now_epoch_seconds(conn)
    if not hear_holder(conn, message.holder, message.seq, now, message.service):
        return Reply(seq=message.seq)
    _note_drops(conn, message, now)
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
    hear_holder(conn, farewell.holder, FAREWELL_SEQ, now, farewell.service)
    forget_loss(conn, f"silent {farewell.holder}")
    _note_drops(conn, farewell, now)
    if not farewell.complete:
        if not farewell.dropped_calls:
            record_loss(conn, f"torn {farewell.holder}", now, farewell.service, "lost", None)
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


def note_missing_holders(conn: Connection) -> None:
    """A silent holder's last calls may be in a spool that nobody will replay: reports say so."""
    for holder, heard_at, service, missed in holders_missed_or_back(conn, now_epoch_seconds(conn)):
        mark_missed(conn, holder, missed)
        if missed:
            record_loss(conn, f"silent {holder}", heard_at, service, "lost", None)
        else:
            forget_loss(conn, f"silent {holder}")


def _note_drops(conn: Connection, word: Message | Farewell, now: float) -> None:
    if word.dropped_calls:
        record_loss(
            conn, f"dropped {word.holder}", now, word.service, "dropped", word.dropped_calls
        )
