"""Charges the ledger's calls to shared accounts."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from sqlalchemy import Connection

from spendfuse.rules.measures import BILLED_MEASURES
from spendfuse.rules.model import RuleSet
from spendfuse.wire.leases import FOREVER, Bounds, LeaseName
from spendfuse_collector.budgets.granting import recall_spare_credit
from spendfuse_collector.budgets.recalls import push_recalls
from spendfuse_collector.budgets.series import (
    counts,
    series_of,
    shared_rules,
    window_at,
)
from spendfuse_collector.store.accounts import (
    AccountChange,
    AccountRow,
    Charge,
    Series,
    charge_accounts,
    exhausts,
    name_account,
    write_marks,
)
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.entries import NANOSECONDS, Entry
from spendfuse_collector.store.leases import LeaseRow, write_leases

_OUT_OF_ROOM = ("exhausted", "too_large")


class Tally:
    """What a batch of entries adds to accounts and leases. No I/O."""

    def __init__(self, rules: RuleSet, new: Sequence[Entry], taken_back: Sequence[Entry]) -> None:
        self.charges: list[Charge] = []
        self._leased: Counter[tuple[int, str, int]] = Counter()
        self._refusing: set[int] = set()
        signed: list[tuple[Entry, Sequence[int]]] = [(entry, entry.amounts) for entry in new]
        signed += [(entry, tuple(-amount for amount in entry.amounts)) for entry in taken_back]
        in_sessions = all(entry.labels.get("session") for entry, _ in signed)
        signed.sort(key=lambda pair: pair[0].ended_ns)
        for rule in shared_rules(rules):
            matching = signed
            if rule.match or ("session" in rule.per and not in_sessions):
                matching = [pair for pair in signed if counts(rule, pair[0].labels)]
            for series in series_of(rule):
                self._add(series, matching)

    def _add(self, series: Series, signed: Iterable[tuple[Entry, Sequence[int]]]) -> None:
        """`signed` is oldest first, so that the latest call's labels choose each limit."""
        rule, measure, index = series.rule, series.measure, BILLED_MEASURES.index(series.measure)
        labels, blanks = rule.key_labels, ("",) * len(rule.key_labels)
        has_window, has_overrides, limit = rule.window, rule.overrides, rule.limit.get(measure)
        charges: dict[tuple[tuple[str, ...], Bounds], Charge] = {}
        window, now = FOREVER, int(time.time())
        for entry, amounts in signed:
            amount = amounts[index]
            refused = entry.cause in _OUT_OF_ROOM and entry.rule == rule.name
            if not (amount or refused):
                continue
            lease = _lease_names(tuple(entry.leases)).get(series.tag) if entry.leases else None
            at = ended_at = entry.ended_ns // NANOSECONDS
            if has_window:
                # A call that ends in the next window was paid for in the one that admitted it.
                if lease and 0 <= lease.window_start <= at + 86_400:
                    at = lease.window_start
                if not window[0] <= at < window[1]:
                    window = window_at(rule, at)
            place = (*map(entry.labels.get, labels, blanks),), window
            charge = charges.get(place)
            if charge is None:
                name = name_account(series, (*zip(labels, place[0], strict=False),), window)
                charge = charges[place] = Charge(name, 0, limit, 0)
            charge.amount += amount
            charge.used_at = ended_at if ended_at < now else now
            if has_overrides:
                charge.rule_limit = rule.limits_for(entry.labels).get(measure)
            if lease:
                self._leased[charge.name.id, lease.holder, lease.number] += amount
            if refused:
                self._refusing.add(charge.name.id)
        self.charges += charges.values()

    def charge_leases(self, account: AccountRow) -> list[LeaseRow]:
        """Move what the entries cost from held to spent, and return the leases that changed."""
        changed = []
        for row in account.leases:
            if amount := self._leased.get((account.id, row.holder, row.number)):
                row.charged += amount
                changed.append(row)
        return changed

    def mark(self, account: AccountRow, limit: int) -> bool:
        """Note a refusal and whether the account is exhausted. True if either is news."""
        before = account.refused_under, account.exhausted
        # With `held`, since the spend that left no room may reach the ledger after the refusal.
        if account.id in self._refusing and exhausts(
            account.spent + account.held, limit, after_refusal=True
        ):
            account.refused_under = limit
        account.exhausted = account.is_exhausted_under(limit)
        return before != (account.refused_under, account.exhausted)


def charge(
    conn: Connection, rules: RuleSet, new: Sequence[Entry], taken_back: Sequence[Entry] = ()
) -> list[AccountChange]:
    """Add entries that are new to the ledger, and take off those found to be twins.

    Returns the changes that a threshold or a kill could follow from.
    """
    tally = Tally(rules, new, taken_back)
    if not tally.charges:
        return []
    accounts = charge_accounts(conn, tally.charges)
    changes, marked, leases, recalled = [], [], [], []
    for added in tally.charges:
        account = accounts[added.name.id]
        if account.leases:
            leases += tally.charge_leases(account)
        if (limit := account.limit) is None:
            continue
        # Calls that no lease paid for have used room that was lent out.
        if account.leases and account.spent + account.held > limit:
            recalled += recall_spare_credit(account.leases, now_epoch_seconds(conn))
        exhausted_before = bool(account.exhausted)
        if tally.mark(account, limit):
            marked.append(account)
        series, key, window = added.name[:3]
        if not (series.rule.alert.at or account.exhausted or exhausted_before):
            continue
        changes.append(
            AccountChange(
                series.rule,
                key,
                window[0] or None,
                window[1] or None,
                series.measure,
                limit,
                account.spent - added.amount,
                account.spent,
                exhausted_before,
                account.exhausted,
            )
        )
    write_marks(conn, marked)
    write_leases(conn, dict.fromkeys(leases + recalled))
    if recalled:
        push_recalls(conn)
    return changes


@lru_cache(4096)
def _lease_names(names: tuple[str, ...]) -> dict[str, LeaseName]:
    """By tag. Of two, the later paid for the call's last request. Spans may carry anything."""
    try:
        return {name.tag: name for name in map(LeaseName.parse, names)}
    except ValueError:
        return {}
